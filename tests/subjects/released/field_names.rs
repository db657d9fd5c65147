//! The names that serde writes for the take-over, for `drain.json` and for a capture.
//!
//! A recorded conversation cannot show every variant, and a field that has a default would go
//! missing from it unnoticed. So the names are read from the source, and a rename fails here until
//! `#[serde(rename)]` keeps the old one.

use std::fs;

use syn::{Attribute, Ident, Item, LitStr};

use super::{Facts, assert_still_true, releases_with};
use crate::repository;

/// These write the API's JSON, which `outputs` covers, or speak only to the same binary.
const LEFT_OUT: [&str; 3] = ["cli", "probe", "status/view.rs"];

/// The value of `#[serde(key = "…")]`, or an empty one for `#[serde(key)]`.
fn serde_option(attributes: &[Attribute], key: &str) -> Option<String> {
    let mut found = None;
    for attribute in attributes.iter().filter(|one| one.path().is_ident("serde")) {
        let parsed = attribute.parse_nested_meta(|option| {
            let value = option
                .value()
                .and_then(syn::parse::ParseBuffer::parse::<LitStr>);
            if option.path.is_ident(key) {
                found = Some(value.map(|text| text.value()).unwrap_or_default());
            }
            Ok(())
        });
        parsed.unwrap();
    }
    found
}

fn is_serialized(attributes: &[Attribute]) -> bool {
    let mut lists = attributes
        .iter()
        .filter_map(|one| one.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("derive") && list.tokens.to_string().contains("Serialize"))
}

fn written_name(ident: &Ident, own: &[Attribute], of_type: &[Attribute]) -> Option<String> {
    let separator = match serde_option(of_type, "rename_all").as_deref() {
        _ if serde_option(own, "skip").is_some() => return None,
        _ if let Some(name) = serde_option(own, "rename") => return Some(name),
        None => return Some(ident.to_string()),
        Some("snake_case") => "_",
        Some("lowercase") => "",
        Some(other) => panic!("no rule for {other}"),
    };
    let mut name = String::new();
    for letter in ident.to_string().chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push_str(separator);
        }
        name.push(letter.to_ascii_lowercase());
    }
    Some(name)
}

/// The fields or the variants of a type that is serialized.
fn written_names(item: &Item) -> Facts {
    match item {
        Item::Struct(it) if is_serialized(&it.attrs) => (it.fields.iter())
            .filter_map(|field| written_name(field.ident.as_ref()?, &field.attrs, &it.attrs))
            .collect(),
        Item::Enum(it) if is_serialized(&it.attrs) => (it.variants.iter())
            .filter_map(|variant| written_name(&variant.ident, &variant.attrs, &it.attrs))
            .collect(),
        _ => Facts::new(),
    }
}

#[test]
fn no_serialized_field_is_renamed() {
    let source = repository().join("felis-userspace/src");
    let mut types = Vec::new();
    for file in glob::glob(&format!("{}/**/*.rs", source.display())).unwrap() {
        let file = file.unwrap();
        if !LEFT_OUT
            .iter()
            .any(|part| file.starts_with(source.join(part)))
        {
            let items = syn::parse_file(&fs::read_to_string(file).unwrap())
                .unwrap()
                .items;
            types.extend(
                items
                    .iter()
                    .map(written_names)
                    .filter(|names| !names.is_empty()),
            );
        }
    }

    for release in releases_with("fields.txt") {
        // A type may have gained names since.
        let recorded = fs::read_to_string(release.join("fields.txt")).unwrap_or_default();
        let is_kept = |line: &&str| {
            let wanted: Facts = line.split(' ').map(String::from).collect();
            types.iter().any(|names| names.is_superset(&wanted))
        };
        let mut facts: Facts = recorded.lines().filter(is_kept).map(String::from).collect();
        facts.extend(
            types
                .iter()
                .map(|names| Vec::from_iter(names.clone()).join(" ")),
        );
        assert_still_true(&release, "fields", || facts.clone());
    }
}
