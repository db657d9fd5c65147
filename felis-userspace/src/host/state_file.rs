//! Reading the JSON files of the state directory, each of which has a format version.

use std::{fs, io, path::Path};

use anyhow::{Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        content => decode(&content?, version).map(Some),
    }
}

/// The version is read first, since the rest of a later format may have any shape.
pub fn decode<T: DeserializeOwned>(content: &[u8], version: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }

    let found = serde_json::from_slice::<Header>(content)?.version;
    ensure!(
        found == version,
        "it has format version {found}, and this felis reads version {version}"
    );
    Ok(serde_json::from_slice(content)?)
}
