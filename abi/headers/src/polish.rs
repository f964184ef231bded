//! Turns cbindgen's output into strict C89 with the tags that DAT programs know.

use regex_lite::{Captures, Regex, Replacer};

use crate::source::{VERBATIM, VERBATIM_64};

fn replace(text: &str, pattern: &str, with: impl Replacer) -> String {
    Regex::new(pattern)
        .expect("the patterns are fixed")
        .replace_all(text, with)
        .into_owned()
}

/// `DAT_EVENT` is `struct dat_event`; the lists of async reasons alone have no prefix.
fn tag(name: &str) -> String {
    let tag = name.to_lowercase();
    match tag.strip_prefix("dat_") {
        Some(short) if tag.ends_with("_async_error_reason") => short.to_owned(),
        _ => tag,
    }
}

/// Replaces each member called `anonymous` with the body of its union.
fn inline_anonymous_unions(text: &str) -> String {
    replace(text, r"    (\w+) anonymous;", |member: &Captures| {
        let end = text
            .find(&format!("}} {};", &member[1]))
            .expect("the union is in this header");
        let start = text[..end].rfind('{').expect("a union has a body");
        format!(
            "    __extension__ union {}}};",
            text[start..end].replace('\n', "\n    ")
        )
    })
}

pub fn polish(text: &str) -> String {
    let text = replace(text, &format!(r"{VERBATIM_64}(\w+)"), "UINT64_C($1)").replace(VERBATIM, "");
    let text = replace(&text, r"/\*\n *(.*)\n *\*/", "/* $1 */");
    let text = replace(&text, r" +// (.*)", " /* $1 */");
    let text = replace(&text, r"(#define .*\n)\n(#define .*\n)\n", "$1$2");
    let text = replace(&text, r"(#define .*\n)\n#define", "$1#define");
    let text = replace(&text, r"(#define .*\n)(/\*|typedef|#ifdef)", "$1\n$2");
    let text = text.replace(",\n}", "\n}").replace('`', "");
    let text = inline_anonymous_unions(&text);
    let text = replace(
        &text,
        r"(?s)typedef (struct|union|enum) (\{.*?\n\}) (\w+);",
        |found: &Captures| {
            // 1.2's DAT_NOT_IMPLEMENTED does not fit in an int.
            let marker = if found[2].contains("0xFFFF0000") {
                "__extension__ "
            } else {
                ""
            };
            format!(
                "{marker}typedef {} {} {} {};",
                &found[1],
                tag(&found[3]),
                &found[2],
                &found[3]
            )
        },
    );
    text.replace(
        "typedef unsigned long long",
        "__extension__ typedef unsigned long long",
    )
}
