//! `ringlane mirror`.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, Subcommand};
use ringlane_client::Client;
use ringlane_common::config::ClientProperties;
use ringlane_common::security::Login;
use ringlane_protocol::messages::*;
use serde_json::{Value, json};

use super::output::{Output, count, fields, optional, table};
use super::{Outcome, security, values, warn};

/// The brokers wait for the source, which may be silent.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const PROMOTION_PAUSE: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Start to copy a Kafka or Ringlane cluster
    Create(Definition),
    /// Change a mirror's addresses, login, selection or throttle
    Alter(Definition),
    /// List the mirrors, with their lag
    List,
    /// Show a mirror's topics, their lag, and any problem
    Describe { name: String },
    /// Wait until all is copied, take the groups' last offsets, and make the topics writable
    Promote {
        name: String,
        /// Only this topic; repeatable
        #[arg(long, value_name = "NAME")]
        topic: Vec<String>,
        /// Act at once, for a source that is gone, and abort the open transactions
        #[arg(long)]
        force: bool,
    },
    /// Forget a mirror that has been promoted. Its topics stay
    Delete {
        name: String,
        /// First promote its topics, as they are now
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub struct Definition {
    name: String,
    /// The source's brokers, separated by commas
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = values::address)]
    source: Vec<String>,
    /// A Kafka client's properties file, for TLS and the login at the source
    #[arg(long, value_name = "FILE")]
    source_config: Option<PathBuf>,
    /// Also copy this schema registry, with its ids; or none
    #[arg(long, value_name = "URL")]
    registry: Option<String>,
    /// The topics whose whole names match [default: all that do not start with __]
    #[arg(long, value_name = "REGEX")]
    topics: Option<String>,
    /// The groups whose whole names match [default: all]
    #[arg(long, value_name = "REGEX")]
    groups: Option<String>,
    /// Bytes a second that each node may fetch, such as 50MiB, or none
    #[arg(long, value_name = "RATE", value_parser = rate)]
    throttle: Option<i64>,
}

fn rate(text: &str) -> Result<i64, &'static str> {
    let bytes = || {
        i64::try_from(text.trim_end_matches("/s").parse::<ByteSize>().ok()?.0)
            .ok()
            .filter(|it| *it > 0)
    };
    (text == "none")
        .then_some(i64::MAX)
        .or_else(bytes)
        .ok_or("expected bytes a second, such as 50MiB, or none")
}

impl Definition {
    fn into_request(self, action: i8) -> Outcome<AlterMirrorRequest> {
        let file = self
            .source_config
            .as_deref()
            .map(security::read_properties)
            .transpose()?;
        let bootstrap = match (self.source.is_empty(), &file) {
            (true, Some(file)) => file.bootstrap.clone(),
            _ => self.source,
        };
        if bootstrap.is_empty() && action == CREATE_MIRROR {
            return Err("name the source's brokers with --source".into());
        }
        let registry = self.registry.map(|url| MirrorRegistry {
            url: if url == "none" { String::new() } else { url },
            user_info: file.as_ref().and_then(|it| it.registry_user_info.clone()),
            shares_login: file.as_ref().is_some_and(|it| it.registry_shares_login),
        });
        let security = |ClientProperties { tls, login, .. }| -> Outcome<_> {
            tls.iter().try_for_each(|it| it.config().map(drop))?;
            let (has_tls, tls) = (tls.is_some(), tls.unwrap_or_default());
            let (certificate, key) = tls
                .identity
                .map(|(chain, key)| (chain.text, key.text))
                .unzip();
            let security = MirrorSecurity {
                has_tls,
                checks_name: tls.checks_name,
                authorities: tls.authorities.map(|it| it.text),
                certificate,
                key,
                mechanism: login.as_ref().map(|it| it.mechanism().name().into()),
                ..Default::default()
            };
            Ok(match login {
                None => security,
                Some(Login::Password { user, password, .. }) => MirrorSecurity {
                    user: Some(user),
                    password: Some(password),
                    ..security
                },
                Some(Login::Token(source)) => {
                    let options = source.options().clone();
                    MirrorSecurity {
                        user: options.client_id,
                        password: options.client_secret,
                        token_url: Some(options.url),
                        token_scope: options.scope,
                        token_authorities: options.authorities.map(|it| it.text),
                        extensions: options.extensions,
                        ..security
                    }
                }
            })
        };
        Ok(AlterMirrorRequest {
            action,
            name: self.name,
            bootstrap,
            security: file.into_iter().map(security).collect::<Result<_, _>>()?,
            registry: Vec::from_iter(registry),
            topic_pattern: self.topics,
            group_pattern: self.groups,
            throttle: self.throttle.unwrap_or(-1),
            ..Default::default()
        })
    }
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    let request = |action, name, topics, force| AlterMirrorRequest {
        action,
        name,
        topics,
        force,
        ..Default::default()
    };
    match command {
        Command::Create(definition) => {
            define(definition.into_request(CREATE_MIRROR)?, client, output).await
        }
        Command::Alter(definition) => {
            define(definition.into_request(CHANGE_MIRROR)?, client, output).await
        }
        Command::List => list(&client.mirrors(None).await?, output),
        Command::Describe { name } => {
            let mirror = described(&name, client).await?;
            output.show(&as_json(&mirror), || as_text(&mirror))
        }
        Command::Promote { name, topic, force } => {
            finish(request(PROMOTE_MIRROR, name, topic, force), client, output).await
        }
        Command::Delete { name, force } => {
            finish(
                request(DELETE_MIRROR, name, Vec::new(), force),
                client,
                output,
            )
            .await
        }
    }
}

async fn described(name: &str, client: &Client) -> Outcome<DescribedMirror> {
    Ok(client
        .mirrors(Some(name))
        .await?
        .pop()
        .ok_or("the broker's answer leaves out the mirror")?)
}

async fn define(request: AlterMirrorRequest, client: &Client, output: Output) -> Outcome {
    client.alter_mirror(&request).await?;
    let mirror = described(&request.name, client).await?;
    mirror.problems.iter().for_each(warn);
    for topic in &mirror.topics {
        topic
            .problem
            .iter()
            .for_each(|problem| warn(format!("topic {} ({}): {problem}", topic.name, topic.state)));
    }
    let copied = mirror
        .topics
        .iter()
        .filter(|it| it.state == "following")
        .count();
    if mirror.topics.is_empty()
        && let Some(pattern) = &mirror.topic_pattern
    {
        warn(format!(
            "no topic of the source matches {pattern:?} yet. It is a regular expression for the whole name, such as 'orders|logs-.*'"
        ));
    }
    output.show(&as_json(&mirror), || {
        format!(
            "Mirror {} copies {} from cluster {}.\n",
            mirror.name,
            count(copied, "topic"),
            super::output::printable(mirror.source_cluster_id.as_bytes())
        )
    })
}

/// Repeats a promotion or a deletion until it waits for nothing.
async fn finish(request: AlterMirrorRequest, client: &Client, output: Output) -> Outcome {
    let (mut warnings, mut reported) = (Vec::new(), None);
    let promoted = loop {
        let response = client.alter_mirror(&request).await?;
        // At once, since the next request could not tell what this one has aborted.
        for warning in response.warnings {
            if !warnings.contains(&warning) {
                warn(&warning);
                warnings.push(warning);
            }
        }
        match response.waiting_for {
            None => break response.promoted,
            Some(reason) if reported.replace(reason.clone()).as_ref() != Some(&reason) => {
                warn(format!("waiting for {reason}"))
            }
            Some(_) => {}
        }
        tokio::time::sleep(PROMOTION_PAUSE).await;
    };
    output.show(
        &json!({"name": request.name, "promoted": promoted, "warnings": warnings}),
        || match request.action {
            DELETE_MIRROR => format!("Deleted mirror {}.\n", request.name),
            _ => format!(
                "Promoted {} of mirror {}, which can now be written to.\n",
                count(promoted.len(), "topic"),
                request.name
            ),
        },
    )
}

fn known(number: i64) -> Option<i64> {
    (number >= 0).then_some(number)
}

fn as_json(mirror: &DescribedMirror) -> Value {
    let partition = |it: &MirrorPartition| json!({"partition": it.partition, "end_offset": known(it.end_offset), "source_end_offset": known(it.source_end_offset), "lag": it.lag(), "silent_ms": known(it.silent_ms), "stopped": it.is_stopped, "problem": it.problem});
    let topic = |it: &DescribedMirrorTopic| json!({"name": it.name, "state": it.state, "lag": it.lag(), "problem": it.problem, "partitions": Vec::from_iter(it.partitions.iter().map(partition))});
    json!({
        "name": mirror.name,
        "state": mirror.state(),
        "source": mirror.bootstrap,
        "source_cluster_id": mirror.source_cluster_id,
        "security_protocol": mirror.security_protocol,
        "user": mirror.user,
        "topic_pattern": mirror.topic_pattern,
        "group_pattern": mirror.group_pattern,
        "throttle": Some(mirror.throttle).filter(|it| *it < i64::MAX),
        "lag": mirror.lag(),
        "refreshed_ago_ms": known(mirror.refreshed_ago_ms),
        "groups": mirror.groups,
        "problems": mirror.problems,
        "missing_users": mirror.missing_users,
        "topics": Vec::from_iter(mirror.topics.iter().map(topic)),
    })
}

fn list(mirrors: &[DescribedMirror], output: Output) -> Outcome {
    let row = |it: &DescribedMirror| {
        [
            it.name.clone(),
            it.state().into(),
            it.bootstrap.join(","),
            it.topics.len().to_string(),
            optional(it.lag()),
        ]
    };
    output.show(&Vec::from_iter(mirrors.iter().map(as_json)), || {
        table(
            ["MIRROR", "STATE", "SOURCE", "TOPICS", "LAG"],
            mirrors.iter().map(row),
        )
    })
}

fn as_text(mirror: &DescribedMirror) -> String {
    let login = mirror
        .user
        .as_ref()
        .map(|it| format!(", as {it}"))
        .unwrap_or_default();
    let mut rows = vec![
        ("Mirror", mirror.name.clone()),
        ("State", mirror.state().into()),
        (
            "Source",
            format!(
                "{} ({}{login})",
                mirror.bootstrap.join(","),
                mirror.security_protocol
            ),
        ),
        ("Source cluster", mirror.source_cluster_id.clone()),
        (
            "Selects",
            format!(
                "topics {}, groups {}",
                mirror.topic_pattern.as_deref().unwrap_or("all"),
                mirror.group_pattern.as_deref().unwrap_or("all")
            ),
        ),
        (
            "Throttle",
            optional(
                (mirror.throttle < i64::MAX)
                    .then(|| format!("{}/s on each node", ByteSize(mirror.throttle as u64))),
            ),
        ),
        (
            "Lag",
            mirror
                .lag()
                .map_or("not known".into(), |it| count(it, "offset")),
        ),
        (
            "Groups",
            optional(
                known(mirror.refreshed_ago_ms)
                    .map(|ms| format!("{}, as of {} s ago", mirror.groups, ms / 1000)),
            ),
        ),
    ];
    rows.extend(
        (!mirror.missing_users.is_empty())
            .then(|| ("Users to create", mirror.missing_users.join(", "))),
    );
    rows.extend(mirror.problems.iter().map(|it| ("Problem", it.clone())));
    let topic = |it: &DescribedMirrorTopic| {
        [
            it.name.clone(),
            it.state.clone(),
            optional(Some(it.partitions.len()).filter(|it| *it > 0)),
            optional(it.lag().filter(|_| !it.partitions.is_empty())),
            optional(it.problem.as_ref()),
        ]
    };
    let mut sections = vec![
        fields(rows),
        table(
            ["TOPIC", "STATE", "PARTITIONS", "LAG", "PROBLEM"],
            mirror.topics.iter().map(topic),
        ),
    ];
    let troubled = mirror.topics.iter().flat_map(|topic| {
        topic.partitions.iter().filter_map(|it| {
            let problem = format!(
                "{}{}",
                if it.is_stopped { "stopped: " } else { "" },
                it.problem.as_ref()?
            );
            Some([
                topic.name.clone(),
                it.partition.to_string(),
                optional(known(it.end_offset)),
                optional(known(it.source_end_offset)),
                problem,
            ])
        })
    });
    let troubled = Vec::from_iter(troubled);
    sections.extend((!troubled.is_empty()).then(|| {
        table(
            ["TOPIC", "PARTITION", "END", "SOURCE-END", "PROBLEM"],
            troubled,
        )
    }));
    sections.join("\n")
}
