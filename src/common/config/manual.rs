//! Writes the tables of docs/settings.md, and fails when the page is out of date.

use std::collections::BTreeMap;

use super::layers::Layers;
use super::schema::{Scope, Setting};
use super::value::Kind;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
const MARKER: &str = "<!-- The rest is generated from src/common/config/table.rs: UPDATE_DOCS=1 cargo test --lib config -->\n";

fn allowed(setting: &Setting) -> String {
    let kind = match setting.kind {
        Kind::Boolean | Kind::String | Kind::List => (setting.expected)(),
        number => format!("{number:?}").to_lowercase(),
    };
    let relations = setting
        .relations
        .iter()
        .map(|(relation, other)| format!("{} `{other}`", relation.words()));
    let parts: Vec<String> = [kind]
        .into_iter()
        .chain(setting.bounds())
        .chain(relations)
        .collect();
    parts.join(", ")
}

/// The defaults of replication follow the size of the cluster.
fn default(setting: &'static Setting) -> String {
    match [1, 3].map(|copies| Layers::default().fitted_to(copies).default_of(setting)) {
        [Some(alone), Some(replicated)] if alone != replicated => {
            format!("`{alone}` to `{replicated}`")
        }
        [Some(text), _] => format!("`{text}`"),
        [None, _] => "none".into(),
    }
}

fn marked(setting: &Setting) -> String {
    format!(
        "`{}`{}",
        setting.name,
        if setting.dynamic { "" } else { " †" }
    )
}

fn broker_names(setting: &Setting) -> String {
    let names: Vec<String> = setting
        .inherits
        .iter()
        .map(|(name, _)| marked(&Scope::Broker.rows()[*name]))
        .collect();
    names.join(", ")
}

fn section(title: &str, scope: Scope) -> String {
    let for_broker = scope == Scope::Broker;
    let mut text = format!("\n## {title} settings\n\n");
    text += match for_broker {
        true => "| Name | Default | Values | Meaning |\n|---|---|---|---|\n",
        false => {
            "| Name | Default | Values | Meaning | Broker-wide default |\n|---|---|---|---|---|\n"
        }
    };
    let mut without_effect: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for setting in scope.rows().values().filter(|setting| !setting.derived) {
        let name = if for_broker {
            marked(setting)
        } else {
            format!("`{}`", setting.name)
        };
        let inherited = broker_names(setting);
        if setting.honoured {
            let default = default(setting);
            text += &format!(
                "| {name} | {default} | {} | {} |",
                allowed(setting),
                setting.meaning
            );
            text += &if for_broker {
                "\n".into()
            } else {
                format!(" {inherited} |\n")
            };
        } else {
            let same_name = inherited.is_empty() || inherited == name;
            let names = if same_name {
                name
            } else {
                format!("{name} ({inherited})")
            };
            without_effect
                .entry(&setting.meaning)
                .or_default()
                .push(names);
        }
    }
    if !without_effect.is_empty() {
        text += "\nThese are accepted, checked and described, and have no effect:\n\n| Names | Why |\n|---|---|\n";
        for (reason, names) in without_effect {
            text += &format!("| {} | {reason} |\n", names.join(", "));
        }
    }
    text
}

#[test]
fn the_page_matches_the_table() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (preface, _) = page.split_once(MARKER).expect("the page has its marker");
    let sections = [
        ("Broker", Scope::Broker),
        ("Topic", Scope::Topic),
        ("Group", Scope::Group),
    ];
    let current = format!(
        "{preface}{MARKER}{}",
        sections
            .map(|(title, scope)| section(title, scope))
            .concat()
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, current).unwrap();
    } else {
        assert!(
            page == current,
            "docs/settings.md is stale: run UPDATE_DOCS=1 cargo test --lib config"
        );
    }
}
