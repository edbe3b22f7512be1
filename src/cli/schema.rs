//! `ringlane schema`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use ringlane_client::Client;
use ringlane_common::security::{read_text, read_text_from};
use ringlane_registry::api::subject_path;
use ringlane_registry::{Format, Reference};
use serde_json::{Value, json};

use super::output::{Output, printable, table};
use super::registry::call;
use super::{Outcome, values, warn};

#[derive(Subcommand)]
pub enum Command {
    /// List the subjects, or the versions of one
    List {
        #[arg(value_parser = values::name)]
        subject: Option<String>,
        /// Also those that are softly deleted
        #[arg(long)]
        deleted: bool,
    },
    /// Print a schema
    Get {
        #[arg(value_parser = values::name, required_unless_present = "id")]
        subject: Option<String>,
        /// [default: the latest]
        #[arg(long, value_name = "N")]
        version: Option<u32>,
        /// The schema with this id, whatever its subject
        #[arg(long, value_name = "N", conflicts_with_all = ["subject", "version"])]
        id: Option<u32>,
    },
    /// Register a schema, unless the subject has it already
    Register(Definition),
    /// Test whether the subject would take a schema, and exit with 1 if not
    Check(Definition),
    /// Delete a subject or a version softly, which keeps its records readable
    Delete {
        #[arg(value_parser = values::name)]
        subject: String,
        #[arg(long, value_name = "N")]
        version: Option<u32>,
        /// Remove what has been deleted softly. Records with its schemas can then no longer be decoded
        #[arg(long)]
        permanent: bool,
    },
    /// Show or set the compatibility level of a subject, or the default
    Compatibility {
        #[arg(value_parser = values::name)]
        subject: Option<String>,
        /// none, backward, forward or full, of which the last three may end in _transitive
        #[arg(long, value_name = "LEVEL")]
        set: Option<String>,
    },
}

#[derive(Args)]
pub struct Definition {
    /// Usually TOPIC-value or TOPIC-key
    #[arg(value_parser = values::name)]
    subject: String,
    /// Or - for standard input
    file: PathBuf,
    /// [default: by the file's name, which ends in .avsc, .proto or .schema.json]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    kind: Option<Kind>,
    /// A schema that it refers to by NAME; repeatable
    #[arg(long, value_name = "NAME=SUBJECT[@VERSION]", value_parser = reference)]
    reference: Vec<Reference>,
    /// Store it in its normalized form
    #[arg(long)]
    normalize: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Avro,
    Protobuf,
    Json,
}

fn reference(text: &str) -> Result<Reference, String> {
    let (name, place) =
        values::pair(text).map_err(|_| "expected NAME=SUBJECT, or NAME=SUBJECT@VERSION")?;
    let (subject, version) = place
        .rsplit_once('@')
        .and_then(|(subject, it)| Some((subject, it.parse().ok()?)))
        .unwrap_or((&place, -1));
    Ok(Reference {
        name,
        subject: subject.into(),
        version,
    })
}

impl Definition {
    fn body(&self) -> Outcome<Value> {
        let name = self.file.to_string_lossy().to_lowercase();
        let endings = [
            (".avsc", Kind::Avro),
            (".proto", Kind::Protobuf),
            (".schema.json", Kind::Json),
        ];
        // An Avro schema is JSON too, and would pass as a JSON Schema that allows nearly anything.
        let kind =
            match self.kind.or(endings
                .iter()
                .find(|it| name.ends_with(it.0))
                .map(|it| it.1))
            {
                Some(Kind::Avro) => Format::Avro,
                Some(Kind::Protobuf) => Format::Protobuf,
                Some(Kind::Json) => Format::Json,
                None => return Err(format!(
                    "the name of {:?} does not tell its type: give --type avro, protobuf or json",
                    self.file
                )
                .into()),
            };
        let text = match &*name {
            "-" => read_text_from(std::io::stdin(), "standard input")?,
            _ => read_text(&self.file)?,
        };
        Ok(json!({"schemaType": kind, "schema": text, "references": self.reference}))
    }
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    let at = |subject: &str, rest: &str| subject_path("subjects", subject) + rest;
    match command {
        Command::List {
            subject: None,
            deleted,
        } => {
            let subjects =
                call(client, "GET", &format!("/subjects?deleted={deleted}"), None).await?;
            output.show(&subjects, || {
                table(
                    ["SUBJECT"],
                    subjects
                        .as_array()
                        .into_iter()
                        .flatten()
                        .map(|it| [text_of(it)]),
                )
            })
        }
        Command::List {
            subject: Some(subject),
            deleted,
        } => {
            let mut rows = Vec::new();
            for number in call(
                client,
                "GET",
                &at(&subject, &format!("/versions?deleted={deleted}")),
                None,
            )
            .await?
            .as_array()
            .into_iter()
            .flatten()
            {
                let it = call(
                    client,
                    "GET",
                    &at(&subject, &format!("/versions/{number}?deleted=true")),
                    None,
                )
                .await?;
                rows.push(json!({"version": number, "id": it["id"], "type": it["schemaType"], "deleted": it["deleted"] == true}));
            }
            output.show(&rows, || {
                table(
                    ["VERSION", "ID", "TYPE", "DELETED"],
                    rows.iter().map(|row| {
                        ["version", "id", "type", "deleted"].map(|it| text_of(&row[it]))
                    }),
                )
            })
        }
        Command::Get {
            subject,
            version,
            id,
        } => {
            let by_version = || {
                at(
                    &subject.unwrap_or_default(),
                    &version.map_or("/versions/latest".into(), |it| format!("/versions/{it}")),
                )
            };
            let found = call(
                client,
                "GET",
                &id.map_or_else(by_version, |it| format!("/schemas/ids/{it}")),
                None,
            )
            .await?;
            let text = text_of(&found["schema"]);
            output.show(&found, || {
                text.lines()
                    .map(|it| {
                        Vec::from_iter(it.split('\t').map(|it| printable(it.as_bytes()))).join("\t")
                            + "\n"
                    })
                    .collect()
            })
        }
        Command::Register(given) => {
            let target = at(
                &given.subject,
                &format!("/versions?normalize={}", given.normalize),
            );
            let it = call(client, "POST", &target, Some(&given.body()?)).await?;
            output.show(
                &json!({"subject": it["subject"], "version": it["version"], "id": it["id"]}),
                || {
                    format!(
                        "It is version {} of {:?}, with the id {}\n",
                        it["version"], given.subject, it["id"]
                    )
                },
            )
        }
        Command::Check(given) => {
            let (body, test) = (
                given.body()?,
                format!("/compatibility{}", at(&given.subject, "/versions")),
            );
            // Registering a version again does nothing, however the later ones differ.
            let verdict = match call(client, "POST", &at(&given.subject, ""), Some(&body)).await {
                Ok(_) => json!({"is_compatible": true, "messages": []}),
                Err(_) => call(client, "POST", &test, Some(&body)).await?,
            };
            let reasons = Vec::from_iter(
                verdict["messages"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(text_of),
            );
            if let Err(cause) = call(client, "GET", &at(&given.subject, "/versions"), None).await {
                warn(format!("it was compared with nothing: {cause}"));
            }
            output.show(&verdict, || {
                if reasons.is_empty() {
                    "It is compatible\n".into()
                } else {
                    String::new()
                }
            })?;
            if reasons.is_empty() {
                Ok(())
            } else {
                Err(format!("it is not compatible: {}", reasons.join("; ")).into())
            }
        }
        Command::Delete {
            subject,
            version,
            permanent,
        } => {
            let rest = format!(
                "{}?permanent={permanent}",
                version
                    .map(|it| format!("/versions/{it}"))
                    .unwrap_or_default()
            );
            let versions = match call(client, "DELETE", &at(&subject, &rest), None).await? {
                all @ Value::Array(_) => all,
                only => json!([only]),
            };
            output.show(
                &json!({"subject": subject, "versions": versions, "permanent": permanent}),
                || {
                    format!(
                        "Deleted the versions {versions} of {subject:?}{}\n",
                        if permanent { " permanently" } else { "" }
                    )
                },
            )
        }
        Command::Compatibility { subject, set } => {
            if let Some(name) = &subject
                && let Err(cause) = call(client, "GET", &at(name, "/versions"), None).await
            {
                warn(format!("the level applies to no schema yet: {cause}"));
            }
            let target = subject.map_or("/config".into(), |it| subject_path("config", &it));
            if let Some(level) = set {
                call(
                    client,
                    "PUT",
                    &target,
                    Some(&json!({"compatibility": level.replace('-', "_")})),
                )
                .await?;
            }
            let level = call(
                client,
                "GET",
                &format!("{target}?defaultToGlobal=true"),
                None,
            )
            .await?["compatibilityLevel"]
                .take();
            output.show(&json!({"compatibility": level}), || text_of(&level) + "\n")
        }
    }
}
