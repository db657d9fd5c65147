//! The kernel's memory for one table of sources. Each page is made when it is first needed.
#![allow(unsafe_code, reason = "shared memory")]

use anyhow::{Result, ensure};
use aya::maps::{ArrayOfMaps, MapData};
use felis_ebpf::sources::{MAX_PAGES, PAGE_ENTRIES, Page, SourceIndex};

use super::{
    mapping::Mapping,
    source_table::SourceTable,
    sys::{self, MapKind},
};

pub(super) struct SourcePages {
    directory: ArrayOfMaps<MapData>,
    first_page: u32,
    pages: Vec<Mapping<Page>>,
}

impl SourcePages {
    /// `table` is the number of the table among all that share the directory.
    pub fn new(directory: ArrayOfMaps<MapData>, table: u32) -> Self {
        Self {
            directory,
            first_page: table * MAX_PAGES,
            pages: Vec::new(),
        }
    }

    /// Replaces the table, which no packet may be reading, and returns how to search it.
    pub fn write(&mut self, table: &SourceTable) -> Result<SourceIndex> {
        for (number, entries) in (0..).zip(table.entries.chunks(PAGE_ENTRIES)) {
            ensure!(number < MAX_PAGES, "the table of sources is too large");
            if number as usize == self.pages.len() {
                let map = sys::create_map(MapKind::AlignedArray, size_of::<Page>(), 1)?;
                self.directory.set(self.first_page + number, &map, 0)?;
                self.pages.push(Mapping::of(&map, 1)?);
            }
            // SAFETY: the mapping holds a whole page, and only this writes to it.
            let page = unsafe { &mut *self.pages[number as usize].start };
            page[..entries.len()].copy_from_slice(entries);
        }
        Ok(SourceIndex {
            first_page: self.first_page,
            ..table.index
        })
    }
}
