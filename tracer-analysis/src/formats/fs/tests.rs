//! Both implementations pass the same tests, so the portable one is run on Linux too.

use std::fs;

use super::is_same_file;

macro_rules! tests_of {
    ($system:ident) => {
        mod $system {
            use std::fs::{self, File};
            use std::io::ErrorKind;
            use std::path::Path;

            use crate::formats::fs::$system::*;

            #[test]
            fn an_empty_path_is_the_current_directory() {
                let pinned = Pinned::directory(Path::new("")).unwrap();
                assert!(crate::formats::fs::is_same_file(
                    &pinned.path(),
                    Path::new(".")
                ));
            }

            #[test]
            fn what_does_not_exist_cannot_be_pinned() {
                let root = tempfile::tempdir().unwrap();
                let absent = root.path().join("absent");
                for result in [Pinned::entry(&absent), Pinned::directory(&absent)] {
                    assert_eq!(result.err().unwrap().kind(), ErrorKind::NotFound);
                }
            }

            #[test]
            fn directories_are_made_at_any_depth_but_not_over_a_file() {
                let root = tempfile::tempdir().unwrap();
                create_directories(&root.path().join("a/b")).unwrap();
                create_directories(&root.path().join("a/b")).unwrap();
                fs::write(root.path().join("a/b/file"), "").unwrap();
                assert!(create_directories(&root.path().join("a/b/file")).is_err());
            }

            #[test]
            fn a_folder_is_moved_out_of_a_private_directory_which_then_disappears() {
                let root = tempfile::tempdir().unwrap();
                let parent = Pinned::directory(root.path()).unwrap();
                let (cleaner, private) = create_private_directory(&parent, ".staging").unwrap();
                let folder = private.path().join("folder");
                fs::create_dir(&folder).unwrap();
                give_tree_to_caller(&folder).unwrap();
                fs::rename(folder, parent.path().join("folder")).unwrap();
                drop(cleaner);
                assert!(root.path().join("folder").is_dir());
                assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
            }

            #[test]
            fn only_a_regular_file_is_opened() {
                let root = tempfile::tempdir().unwrap();
                File::create(root.path().join("file")).unwrap();
                assert!(
                    open_if_regular(&root.path().join("file"))
                        .unwrap()
                        .is_some()
                );
                assert!(open_if_regular(root.path()).unwrap().is_none());
                assert!(open_if_regular(&root.path().join("absent")).is_err());
            }

            #[cfg(target_os = "linux")]
            #[test]
            fn a_pipe_is_refused_without_waiting_for_a_writer() {
                let root = tempfile::tempdir().unwrap();
                let pipe = root.path().join("pipe");
                nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
                assert!(open_if_regular(&pipe).unwrap().is_none());
                assert!(!is_device(&pipe.metadata().unwrap()));
                assert!(!crate::formats::fs::is_same_file(&pipe, &pipe));
            }

            #[cfg(unix)]
            #[test]
            fn a_link_is_pinned_as_a_link_and_a_device_as_a_device() {
                let root = tempfile::tempdir().unwrap();
                let link = root.path().join("link");
                std::os::unix::fs::symlink("/dev/null", &link).unwrap();
                let metadata_of = |path: &Path| Pinned::entry(path).unwrap().metadata().unwrap();
                assert!(metadata_of(&link).is_symlink());
                assert!(is_device(&metadata_of(Path::new("/dev/null"))));
            }

            #[cfg(unix)]
            #[test]
            fn a_file_that_replaces_a_private_one_is_private() {
                use std::os::unix::fs::PermissionsExt;

                let replaced = tempfile::NamedTempFile::new().unwrap();
                let root = tempfile::tempdir().unwrap();
                let file = File::create(root.path().join("new")).unwrap();
                set_up_new_file(&file, Some(&replaced.as_file().metadata().unwrap())).unwrap();
                assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            }
        }
    };
}

#[cfg(target_os = "linux")]
tests_of!(linux);
tests_of!(portable);

#[test]
fn a_hard_link_is_the_same_file_and_a_copy_is_not() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    fs::write(path("file"), "content").unwrap();
    fs::hard_link(path("file"), path("link")).unwrap();
    fs::copy(path("file"), path("copy")).unwrap();
    assert!(is_same_file(&path("file"), &path("link")));
    assert!(!is_same_file(&path("file"), &path("copy")));
    assert!(!is_same_file(&path("absent"), &path("absent")));
}
