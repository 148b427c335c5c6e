//! The language of what people read: verdicts, findings and advice. The translations are in `locales/`.
//!
//! Text is English, except inside [`in_chosen_language`]. So JSON, traces and all that goes to other hosts stay as they
//! are, whatever the user has chosen. A result that is wanted in both ways is a [`Bilingual`].

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Deref;
use std::sync::OnceLock;

use serde::{Serialize, Serializer};

/// A process runs one command, so it has one choice.
static CHOSEN: OnceLock<Language> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Language> = const { Cell::new(Language::English) };
}

/// A language that npu-trace can answer in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Language {
    /// The language of the source.
    #[default]
    English,
    /// Simplified Chinese.
    Chinese,
}

impl Language {
    /// Makes this the language of [`in_chosen_language`]. Call it before anything is analysed.
    pub fn choose(self) {
        let _ = CHOSEN.set(self);
    }

    /// The language in which this thread now makes text.
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Its tag in HTML, which is also the name of its file of translations.
    pub fn tag(self) -> &'static str {
        match self {
            Self::English => "en",
            Self::Chinese => "zh-CN",
        }
    }

    /// Does some work, and has its text made in this language.
    pub fn speak<T>(self, work: impl FnOnce() -> T) -> T {
        let before = CURRENT.replace(self);
        let result = work();
        CURRENT.set(before);
        result
    }

    fn chosen() -> Self {
        CHOSEN.get().copied().unwrap_or_default()
    }
}

/// Does some work, and has its text made in the language that the user chose.
pub fn in_chosen_language<T>(work: impl FnOnce() -> T) -> T {
    Language::chosen().speak(work)
}

/// The translation into the current language. It has `%{name}` where the English text has `{name}`.
pub fn translation(english: &str) -> Option<&str> {
    let language = Language::current();
    if language == Language::English {
        return None;
    }
    match rust_i18n::t!(english, locale = language.tag()) {
        Cow::Borrowed(text) if text != english => Some(text),
        _ => None,
    }
}

/// A fixed text of ours in the current language.
pub fn phrase(english: &str) -> &str {
    translation(english).unwrap_or(english)
}

/// Like `format!`, in the current language. Every value is named, as `name = value` or as a variable of that name.
#[macro_export]
macro_rules! translated_format {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($english:literal, $($name:ident $(= $value:expr)?),+ $(,)?) => {
        match $crate::model::language::translation($english) {
            None => format!($english, $($name = $crate::translated_format!(@value $name $($value)?)),+),
            Some(pattern) => $crate::model::language::replace_patterns(
                pattern,
                &[$(stringify!($name)),+],
                &[$(ToString::to_string(&$crate::translated_format!(@value $name $($value)?))),+],
            ),
        }
    };
}
#[doc(hidden)]
pub use rust_i18n::replace_patterns;
pub use translated_format as tr;

/// A result in English and in the chosen language. It dereferences to the one in the current language.
#[derive(Clone, Debug, Default)]
pub struct Bilingual<T> {
    english: T,
    /// It is `None` if the user chose English.
    chosen: Option<T>,
}

impl<T> Bilingual<T> {
    /// Makes the result once in each language.
    pub fn of(make: impl Fn() -> T) -> Self {
        let has_other_language = Language::chosen() != Language::English;
        Self {
            english: Language::English.speak(&make),
            chosen: has_other_language.then(|| in_chosen_language(&make)),
        }
    }

    /// Changes the result in each language.
    pub fn update(&mut self, change: impl Fn(&mut T)) {
        Language::English.speak(|| change(&mut self.english));
        if let Some(chosen) = &mut self.chosen {
            in_chosen_language(|| change(chosen));
        }
    }
}

impl<T> Bilingual<Option<T>> {
    /// Whether there is a result does not depend on the language.
    pub fn transpose(self) -> Option<Bilingual<T>> {
        Some(Bilingual {
            english: self.english?,
            chosen: self.chosen.flatten(),
        })
    }
}

impl<T> Deref for Bilingual<T> {
    type Target = T;

    fn deref(&self) -> &T {
        match (&self.chosen, Language::current()) {
            (Some(chosen), Language::Chinese) => chosen,
            _ => &self.english,
        }
    }
}

impl<T: Serialize> Serialize for Bilingual<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.english.serialize(serializer)
    }
}
