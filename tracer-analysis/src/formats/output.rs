//! An output file that is called `FILE.partial` while it is written, and `FILE` only when it is finished.
//!
//! Until then every earlier file stays. That includes the `FILE.partial` of a run that was killed: the new file is then
//! `FILE.2.partial`. The directory is pinned once, and no link in it is followed, since other users may write there too.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::authorship::{Author, has_written};
use super::fs::system::{self, Pinned};
use crate::model::Diagnostic;

/// The command-line option that names an output file. The advice of an error tells the user to change it.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum OutputOption {
    /// `-o`, which nearly every command has.
    #[strum(serialize = "-o")]
    Output,
    /// `--html` of `report` and `compare`.
    #[strum(serialize = "--html")]
    Html,
    /// `--csv` of `report` and `compare`.
    #[strum(serialize = "--csv")]
    Csv,
    /// `--anomalies` of `report`.
    #[strum(serialize = "--anomalies")]
    Anomalies,
}

/// An output file that is being written. It ends with [`Self::finish`] or [`Self::discard`].
pub struct Output {
    path: PathBuf,
    directory: Pinned,
    /// `None` for a device such as `/dev/null`, which is written directly, and must never be replaced.
    partial: Option<PartialFile>,
    author: Author,
    option: OutputOption,
}

/// The file that holds the bytes until the output is finished.
struct PartialFile {
    /// The path as the user would write it.
    path: PathBuf,
    file: File,
}

impl Output {
    /// Starts the file that `-o` names. Returns the output, and the file to write to.
    pub fn create(path: &Path) -> Result<(Self, File)> {
        Self::create_as(Author::current().clone(), path)
    }

    /// Like [`Self::create`], but `author` decides which earlier file may be replaced.
    pub fn create_as(author: Author, path: &Path) -> Result<(Self, File)> {
        Self::open(author, OutputOption::Output, path)
    }

    /// Writes a whole file at once. After an error, an earlier file of that name is as it was.
    pub fn save(path: &Path, option: OutputOption, content: &[u8]) -> Result<()> {
        let (output, mut file) = Self::open(Author::current().clone(), option, path)?;
        if let Err(error) = file.write_all(content) {
            output.discard();
            bail!(write_failure(path, option, &error));
        }
        output.finish()?;
        Ok(())
    }

    fn open(author: Author, option: OutputOption, path: &Path) -> Result<(Self, File)> {
        let failure = |error: io::Error| write_failure(path, option, &error);
        let refusal = |what: &str| {
            Diagnostic::new(format!("cannot write {}: it is {what}", path.display()))
                .with_advice(format!("Name a file with {option}."))
        };
        let Some(parent) = directory_of(path) else {
            Pinned::directory(path).map_err(failure)?;
            bail!(refusal("a directory"));
        };
        let mut output = Self {
            path: path.into(),
            directory: Pinned::directory(parent).map_err(failure)?,
            partial: None,
            author,
            option,
        };

        if let Ok(existing) = Pinned::entry(&output.pinned_path(path))
            && let Ok(metadata) = existing.metadata()
        {
            if system::is_device(&metadata) {
                let device = File::options().write(true).open(existing.path());
                return Ok((output, device.map_err(failure)?));
            }
            ensure!(!metadata.is_symlink(), refusal("a symbolic link"));
            ensure!(metadata.is_file(), refusal("not a regular file"));
        }
        ensure!(output.may_replace_earlier_file(), output.author.refusal(path));
        ensure!(
            !output.other_partials().any(|(_, file)| is_being_written(&file)),
            Diagnostic::new(format!("another npu-trace is writing {}", path.display()))
                .with_advice(format!("Choose another name with {option}."))
        );
        let file = output.create_partial().map_err(failure)?;
        Ok((output, file))
    }

    /// The name that the file will have when it is finished.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the bytes are until [`Self::finish`].
    pub(crate) fn unfinished_path(&self) -> &Path {
        self.partial.as_ref().map_or(&self.path, |partial| &partial.path)
    }

    /// Describes a failure to write to the unfinished file.
    pub(crate) fn write_failure(&self, error: &io::Error) -> Diagnostic {
        write_failure(self.unfinished_path(), self.option, error)
    }

    /// Makes a file with no name on the output's disk, for what is still to be merged into the output.
    pub(crate) fn scratch_file(&self) -> io::Result<File> {
        match self.partial {
            Some(_) => tempfile::tempfile_in(self.directory.path()),
            None => tempfile::tempfile(),
        }
    }

    /// A file that is not empty, and that [`Self::finish`] would replace or remove.
    pub(crate) fn superseded_file(&self) -> Option<PathBuf> {
        let earlier = self.earlier_file().and_then(|file| file.metadata().ok());
        if earlier.is_some_and(|metadata| metadata.len() > 0) {
            return Some(self.path.clone());
        }
        let abandoned = self.abandoned_partials().next()?;
        Some(self.path.with_file_name(abandoned.file_name()?))
    }

    /// Gives the file its name, and removes what killed runs have left. Returns its path.
    pub fn finish(self) -> Result<PathBuf> {
        let Some(partial) = &self.partial else {
            return Ok(self.path);
        };
        // A network disk may report only now that it is full, and the earlier file must survive that.
        if let Err(error) = partial.file.sync_data()
            && error.kind() != ErrorKind::InvalidInput
        {
            bail!(self.write_failure(&error));
        }
        let partial_name = partial.path.display();
        ensure!(
            self.may_replace_earlier_file(),
            Diagnostic::new(format!(
                "the result is in {partial_name}, as something else has written {} meanwhile",
                self.path.display()
            ))
            .with_advice("Rename it.")
        );
        fs::rename(self.pinned_path(&partial.path), self.pinned_path(&self.path))
            .with_context(|| format!("the result is in {partial_name}, which cannot be renamed"))?;
        for path in self.abandoned_partials() {
            let _ = fs::remove_file(path);
        }
        Ok(self.path)
    }

    /// Removes the unfinished file. An earlier file of the same name stays as it was.
    pub fn discard(self) {
        if let Some(partial) = &self.partial {
            let _ = fs::remove_file(self.pinned_path(&partial.path));
        }
    }

    fn create_partial(&mut self) -> io::Result<File> {
        let mut path = self.path.with_added_extension("partial");
        let mut number = 1;
        let file = loop {
            match File::create_new(self.pinned_path(&path)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
                result => break result?,
            }
            path = self.path.with_added_extension(format!("{number}.partial"));
        };
        // The lock tells other runs that the file is being written. Some file systems have no locks.
        let _ = file.try_lock();
        let replaced = self.earlier_file().map(|file| file.metadata()).transpose()?;
        system::set_up_new_file(&file, replaced.as_ref())?;
        self.partial = Some(PartialFile {
            path,
            file: file.try_clone()?,
        });
        Ok(file)
    }

    /// The file of this name in the pinned directory, whatever has happened to the directory's path.
    fn pinned_path(&self, path: &Path) -> PathBuf {
        self.directory.path().join(path.file_name().unwrap_or_default())
    }

    /// The regular file that has the output's name now.
    fn earlier_file(&self) -> Option<Pinned> {
        pin_regular_file(&self.pinned_path(&self.path))
    }

    fn may_replace_earlier_file(&self) -> bool {
        self.earlier_file()
            .is_none_or(|file| self.author.may_replace(&file.path()))
    }

    /// The unfinished files that other runs have made for the same name, each with its path.
    fn other_partials(&self) -> impl Iterator<Item = (PathBuf, Pinned)> {
        let own_path = self.pinned_path(self.unfinished_path());
        let entries = fs::read_dir(self.directory.path()).into_iter().flatten();
        entries
            .filter_map(|entry| Some(entry.ok()?.path()))
            .filter(move |path| *path != own_path && is_partial_of(path, &self.path))
            .filter_map(|path| pin_regular_file(&path).map(|file| (path, file)))
    }

    /// The unfinished files that killed runs of this command have left.
    fn abandoned_partials(&self) -> impl Iterator<Item = PathBuf> {
        self.other_partials()
            .filter(|(_, file)| has_written(&self.author.command, &file.path()) && !is_being_written(file))
            .map(|(path, _)| path)
    }
}

/// Whether `path` is `FILE.partial` or `FILE.2.partial`, where `finished` is `FILE`. Only the names are compared.
pub fn is_partial_of(path: &Path, finished: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let finished_name = finished.file_name().unwrap_or_default().as_encoded_bytes();
    let middle = name
        .strip_prefix(finished_name)
        .and_then(|rest| rest.strip_suffix(b".partial"));
    match middle {
        Some([]) => true,
        Some([b'.', number @ ..]) => !number.is_empty() && number.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

/// The error for a failure to write `path`, which `-o` named.
pub fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    write_failure(path, OutputOption::Output, error).into()
}

fn write_failure(path: &Path, option: OutputOption, error: &io::Error) -> Diagnostic {
    let diagnostic = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Diagnostic::new("the disk is full").with_advice(
            format!("Free some space, or write to another disk with {option}."),
        ),
        ErrorKind::NotFound if !path.parent().is_some_and(Path::exists) => {
            Diagnostic::new("its directory does not exist")
                .with_advice(format!("Create it, or choose another with {option}."))
        }
        _ => Diagnostic::new(error.to_string()).with_advice(match option {
            OutputOption::Output => "Choose a writable place with -o, such as -o /var/tmp/job.pftrace.",
            OutputOption::Html => "Choose a writable place with --html.",
            OutputOption::Csv => "Choose a writable place with --csv.",
            OutputOption::Anomalies => "Choose a writable place with --anomalies.",
        }),
    };
    diagnostic.prefixed(format_args!("cannot write {}", path.display()))
}

/// The directory that a file is in. Returns `None` for a path that can only name a directory, such as `out/` or `..`.
fn directory_of(path: &Path) -> Option<&Path> {
    if path.to_string_lossy().ends_with(std::path::is_separator) {
        return None;
    }
    path.file_name().and(path.parent())
}

fn pin_regular_file(path: &Path) -> Option<Pinned> {
    let pinned = Pinned::entry(path).ok()?;
    pinned.metadata().ok()?.is_file().then_some(pinned)
}

fn is_being_written(file: &Pinned) -> bool {
    File::open(file.path()).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Usage;

    #[test]
    fn a_file_gets_its_name_only_when_it_is_finished_and_has_one_writer() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        let (output, _file) = Output::create(&path).unwrap();
        assert!(!path.exists());
        assert!(is_partial_of(output.unfinished_path(), &path));
        let second = Output::create(&path).err().unwrap();
        assert!(second.to_string().starts_with("another npu-trace is writing"));
        assert_eq!(output.finish().unwrap(), path);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_file_that_this_command_did_not_write_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("notes.txt");
        fs::write(&path, "notes").unwrap();
        let error = Output::save(&path, OutputOption::Output, b"new").unwrap_err();
        assert!(Usage::is_cause_of(&error));
        assert_eq!(fs::read_to_string(path).unwrap(), "notes");
    }

    #[test]
    fn advice_names_the_option_that_named_the_file() {
        let directory = tempfile::tempdir().unwrap();
        let advice_for = |name: &str| {
            let error = Output::save(&directory.path().join(name), OutputOption::Html, b"").unwrap_err();
            Diagnostic::of(&error).advice.unwrap()
        };
        assert_eq!(
            advice_for("absent/page"),
            "Create it, or choose another with --html."
        );
        assert_eq!(advice_for(""), "Name a file with --html.");
    }
}
