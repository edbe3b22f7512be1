//! Generates the table of docs/compatibility.md, and fails when the page is out of date.

use ringlane_protocol::ApiKey;

use super::SERVED;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/compatibility.md");
const MARKER: &str = "<!-- The rest is generated from src/broker/server/api/mod.rs: UPDATE_DOCS=1 cargo test --lib manual -->\n";

#[test]
fn the_page_matches_the_served_apis() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (preface, _) = page.split_once(MARKER).expect("the page has its marker");
    let mut current = format!("{preface}{MARKER}\n| Key | API | Versions |\n|---|---|---|\n");
    for api in ApiKey::ALL.iter().filter(|api| api.is_kafka_api()) {
        let versions = match api.versions().into_inner() {
            (oldest, newest) if oldest == newest => oldest.to_string(),
            (oldest, newest) => format!("{oldest}–{newest}"),
        };
        assert!(SERVED.contains(api), "{api} has a codec, but no handler");
        current += &format!("| {} | {api} | {versions} |\n", api.code());
    }
    current += "\nNo other API is served.\n";
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, current).unwrap();
    } else {
        assert!(
            page == current,
            "docs/compatibility.md is stale: run UPDATE_DOCS=1 cargo test --lib manual"
        );
    }
}
