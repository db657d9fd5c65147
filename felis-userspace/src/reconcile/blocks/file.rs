//! `blocks.json`.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    dataplane::{BlockGroup, Blocks},
    host::{StagedFile, state_file},
};

const FILE_NAME: &str = "blocks.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct StoredBlocks {
    version: u32,
    #[serde(default)]
    blocks: Vec<BlockGroup>,
}

pub(super) struct BlockFile {
    path: PathBuf,
    /// What the file has.
    pub blocks: Arc<Blocks>,
    /// Whether it has something that could not be read, and must not be overwritten.
    is_unreadable: bool,
}

impl BlockFile {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            path: state_dir.join(FILE_NAME),
            blocks: Arc::default(),
            is_unreadable: false,
        }
    }

    /// Reads the file. After an error it counts as empty, since a node serves better without its
    /// blocks than not at all.
    pub fn read(&mut self) -> Result<()> {
        let blocks = read_file(&self.path);
        self.is_unreadable = blocks.is_err();
        let blocks = blocks.with_context(|| format!("cannot read {}", self.path.display()))?;
        self.blocks = Arc::new(blocks);
        Ok(())
    }

    pub fn is_unreadable(&self) -> bool {
        self.is_unreadable
    }

    /// Stores these blocks, unless it has them already.
    pub fn store(&mut self, blocks: Arc<Blocks>) -> Result<()> {
        if Arc::ptr_eq(&blocks, &self.blocks) || blocks.is_empty() && self.blocks.is_empty() {
            return Ok(());
        }
        self.write(&blocks)
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        self.blocks = blocks;
        Ok(())
    }

    fn write(&mut self, blocks: &Blocks) -> Result<()> {
        if self.is_unreadable && self.path.exists() {
            let aside = self.path.with_extension("json.unreadable");
            fs::rename(&self.path, &aside)?;
            tracing::warn!(path = %aside.display(), "kept the blocks that could not be read");
        }
        self.is_unreadable = false;
        let content = serde_json::to_string_pretty(&StoredBlocks {
            version: VERSION,
            blocks: blocks.groups(),
        })? + "\n";
        Ok(StagedFile::write(&self.path, content.as_bytes())?.commit()?)
    }
}

fn read_file(path: &Path) -> Result<Blocks> {
    let stored = state_file::read::<StoredBlocks>(path, VERSION)?;
    let groups = stored.map(|stored| stored.blocks).unwrap_or_default();
    Ok(Blocks::default().with(groups)?)
}
