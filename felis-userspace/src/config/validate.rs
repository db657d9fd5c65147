//! `felis validate`, which may be given only a part of a configuration.

use std::path::Path;

use super::{
    check::{Check, CheckSpec, Verify},
    document::Format,
    file::FileTable,
    include,
    inputs::Inputs,
    load::{finish, read_main},
    problem::{InvalidConfig, Problem},
    reader::{Reader, ValidationOptions},
    vip::VipContext,
    vip_set::{VipSet, Vips},
};

pub struct Validated {
    /// The VIPs. `None` if a skipped file keeps them from being known.
    pub vips: Option<Vips>,
    /// How many neighbors there are. `None` if that is not known.
    pub neighbors: Option<usize>,
    pub warnings: Vec<Problem>,
}

pub fn validate(
    path: &Path,
    validation: ValidationOptions,
    inputs: &mut dyn Inputs,
    format: Option<Format>,
    verify: Verify,
) -> Result<Validated, InvalidConfig> {
    let verify = &mut |check: &Check| match check.spec {
        CheckSpec::Exec(_) if validation.skips_files => Ok(()),
        _ => verify(check),
    };
    let mut reader = Reader::new(inputs, path);
    reader.validation = validation;
    let read = reader.parse_file(path, format, |document, reader| {
        if validation.is_fragment {
            let mut vips = VipSet::new(VipContext::new(Vec::new(), None, verify), None);
            include::add_file(document, FileTable::KEYS, &mut vips, reader);
            Some((vips.finish(reader), None))
        } else {
            let config = read_main(document, None, verify, reader)?;
            Some((config.vips, Some(config.bgp.neighbors.len())))
        }
    });

    let (vips, neighbors) = if reader.has_skipped_a_value {
        (None, None)
    } else {
        read.unzip()
    };
    let ((), warnings) = finish(Some(()), reader)?;
    Ok(Validated {
        vips,
        neighbors: neighbors.flatten(),
        warnings,
    })
}
