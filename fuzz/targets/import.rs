//! Other tools' files. Whatever is imported for a node must come out as TOML.
#![no_main]

use felis::{
    config::{InMemory, transcribe},
    import::{Draft, healthchecker, metallb, pathosd},
};

fn assert_is_toml(draft: &Draft) {
    let mut inputs = InMemory::default();
    inputs
        .files
        .insert("out.toml".into(), draft.to_string().into_bytes());
    transcribe("out.toml".as_ref(), None, &mut inputs).expect("the result is readable");
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut inputs = InMemory::default();
    inputs
        .files
        .insert("in.yaml".into(), text.as_bytes().into());
    if let Ok(root) = transcribe("in.yaml".as_ref(), None, &mut inputs) {
        for version in [
            pathosd::PathosdVersion::Current,
            pathosd::PathosdVersion::AsnTwice,
        ] {
            assert_is_toml(&pathosd::import(root.clone(), version));
        }
    }

    let mut sections = healthchecker::IniSections::default();
    if sections.add_file(text).is_ok()
        && let Ok(draft) = healthchecker::import(sections)
    {
        assert_is_toml(&draft);
    }

    let mut resources = metallb::CustomResources::default();
    if resources.add_file(text).is_ok()
        && let Ok(imported) = metallb::import(&resources)
    {
        imported.file_of_a_node();
    }
});
