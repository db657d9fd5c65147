//! An `EnvironmentFile`, read as systemd reads it (systemd.exec(5)).
//!
//! A dotenv library would give other values: it expands `$NAME`, and ends a value at a space or a
//! `#`.

use std::{collections::HashMap, iter::Peekable, str::Chars};

type Text<'a> = Peekable<Chars<'a>>;

pub fn parse(text: &str) -> HashMap<String, String> {
    let mut variables = HashMap::new();
    let mut text = text.chars().peekable();
    while text.peek().is_some() {
        skip_while(&mut text, |c| c.is_ascii_whitespace());
        if text.next_if(|c| matches!(c, '#' | ';')).is_some() {
            skip_while(&mut text, |c| !is_line_end(c));
            continue;
        }
        let name: String =
            std::iter::from_fn(|| text.next_if(|c| *c != '=' && !is_line_end(*c))).collect();
        if text.next() == Some('=') {
            variables.insert(name.trim_end().to_owned(), value(&mut text));
        }
    }
    variables
}

/// Reads a value: any quoted parts, and then the rest of the line.
fn value(text: &mut Text) -> String {
    let mut value = String::new();
    loop {
        skip_while(text, |c| c == ' ' || c == '\t');
        match text.next_if(|c| matches!(c, '\'' | '"')) {
            Some('\'') => value.extend(text.take_while(|c| *c != '\'')),
            Some(_) => push_double_quoted(text, &mut value),
            None => break,
        }
    }

    let mut length_without_blanks = value.len();
    while let Some(character) = text.next_if(|c| !is_line_end(*c)) {
        if character != '\\' {
            value.push(character);
        } else if let Some(escaped) = text.next().filter(|c| !is_line_end(*c)) {
            value.push(escaped);
        }
        if !character.is_ascii_whitespace() {
            length_without_blanks = value.len();
        }
    }
    value.truncate(length_without_blanks);
    value
}

fn push_double_quoted(text: &mut Text, value: &mut String) {
    while let Some(character) = text.next().filter(|c| *c != '"') {
        if character != '\\' {
            value.push(character);
            continue;
        }
        match text.next() {
            None | Some('\n') => {}
            Some(escaped @ ('"' | '\\' | '`' | '$')) => value.push(escaped),
            Some(other) => value.extend(['\\', other]),
        }
    }
}

fn skip_while(text: &mut Text, is_skipped: impl Fn(char) -> bool) {
    while text.next_if(|c| is_skipped(*c)).is_some() {}
}

fn is_line_end(character: char) -> bool {
    matches!(character, '\n' | '\r')
}

#[test]
fn values_are_what_systemd_would_give() {
    for (line, expected) in [
        ("A=correct horse  ", "correct horse"),
        ("# A=no\r\n; A=no\r\nnothing\r\n  A = yes\r\n", "yes"),
        ("A=$HOME#1 ${B} it's", "$HOME#1 ${B} it's"),
        (r#"A='a \ "b" '"#, r#"a \ "b" "#),
        (r#"A="a \"b\" \$ \n""#, r#"a "b" $ \n"#),
        ("A=one\\\ntwo\\ ", "onetwo "),
        ("A='one\ntwo'\nB=1", "one\ntwo"),
        ("A=first\nA=", ""),
    ] {
        assert_eq!(parse(line)["A"], expected, "{line}");
    }
}
