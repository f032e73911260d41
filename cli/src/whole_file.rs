//! Writes a file so that it appears whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};
use tempfile::NamedTempFile;

/// A hidden file beside its target. It is removed unless it is committed.
pub(crate) struct WholeFile {
    partial: NamedTempFile,
    target: PathBuf,
}

impl WholeFile {
    pub(crate) fn create(path: &Path) -> io::Result<Self> {
        let target = resolve(path)?;
        // A file that is replaced passes on its permissions.
        let replaced = fs::metadata(&target).ok();
        if replaced.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        let partial = tempfile::Builder::new()
            .prefix(".dvtower-")
            .suffix(".partial")
            .make_in(folder_of(&target), |path| File::create_new(path))?;
        if let Some(old) = replaced {
            partial.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self { partial, target })
    }

    /// Where it will appear, as an absolute path.
    pub(crate) fn target(&self) -> &Path {
        &self.target
    }

    pub(crate) fn file(&self) -> &File {
        self.partial.as_file()
    }

    /// Returns once the file is on disk under its own name.
    pub(crate) fn commit(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.partial.persist(&self.target)?;
        if cfg!(unix) { File::open(folder_of(&self.target))?.sync_all() } else { Ok(()) }
    }
}

/// The absolute path with its links followed, also of a file that does not exist yet.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| {
        let folder = fs::canonicalize(folder_of(&std::path::absolute(path)?))?;
        Ok(folder.join(path.file_name().unwrap_or_default()))
    })
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Makes an error name the file that it is about.
pub(crate) fn about<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> String {
    move |error| format!("{}: {error}", path.display())
}
