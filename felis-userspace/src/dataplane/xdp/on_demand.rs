//! A map that is made when it is first needed, and that the program finds in a map of one map.

use anyhow::Result;
use aya::maps::{ArrayOfMaps, MapData};

use super::sys::{self, MapKind};

pub(super) struct OnDemand {
    outer: ArrayOfMaps<MapData>,
    inner: Option<MapData>,
}

impl OnDemand {
    pub fn new(outer: ArrayOfMaps<MapData>) -> Self {
        Self { outer, inner: None }
    }

    pub fn get_or_create(
        &mut self,
        kind: MapKind,
        value_size: usize,
        entries: u32,
    ) -> Result<&MapData> {
        match self.inner.take() {
            Some(inner) => Ok(self.inner.insert(inner)),
            None => self.set(sys::create_map(kind, value_size, entries)?),
        }
    }

    /// Gives the program this map. It waits for every running program to finish.
    fn set(&mut self, inner: MapData) -> Result<&MapData> {
        self.outer.set(0, &inner, 0)?;
        Ok(self.inner.insert(inner))
    }
}
