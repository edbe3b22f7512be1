//! `ringlane topic`.

use std::collections::BTreeMap;

use base64::prelude::*;
use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand, value_parser};
use ringlane_client::{Client, Error, NewTopic, Position, Topic, TopicPartition};
use ringlane_common::security::acl::Operation;
use ringlane_protocol::ErrorCode;
use ringlane_protocol::messages::DescribeHealthResponse;
use serde::Serialize;
use serde_json::json;

use super::output::{Output, count, fields, list, optional, table};
use super::{Outcome, values, warn};

#[derive(Subcommand)]
pub enum Command {
    /// Create a topic
    Create(Create),
    /// List the topics
    List {
        /// Include the broker's own topics
        #[arg(long)]
        internal: bool,
    },
    /// Show a topic's partitions, offsets and settings
    Describe {
        #[arg(value_parser = values::name)]
        topic: String,
        /// Include the settings that the topic does not set itself
        #[arg(long)]
        all_settings: bool,
    },
    /// Add partitions, or change settings
    Alter(Alter),
    /// Delete a topic and its records
    Delete {
        #[arg(value_parser = values::name)]
        topic: String,
        /// Succeed if there is no such topic
        #[arg(long)]
        if_exists: bool,
    },
    /// Delete the records before a position
    Trim(Trim),
}

#[derive(Args)]
pub struct Create {
    #[arg(value_parser = values::name)]
    topic: String,
    /// How many partitions [default: the broker's num.partitions]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many copies of each [default: the broker's default.replication.factor]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A topic setting, such as retention.ms=60000; may be repeated
    #[arg(long, alias = "config", value_name = "NAME=VALUE", value_parser = values::setting)]
    set: Vec<(String, String)>,
    /// Succeed, and change nothing, if the topic exists
    #[arg(long)]
    if_not_exists: bool,
    /// Have the broker check the request, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
pub struct Alter {
    #[arg(value_parser = values::name)]
    topic: String,
    /// The new, larger, number of partitions
    #[arg(short, long, group = "change", value_name = "N", value_parser = value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// A topic setting, such as retention.ms=60000; may be repeated
    #[arg(long, alias = "config", group = "change", value_name = "NAME=VALUE", value_parser = values::setting)]
    set: Vec<(String, String)>,
    /// A setting to return to its default; may be repeated
    #[arg(long, group = "change", value_name = "NAME")]
    unset: Vec<String>,
    /// Have the broker check the request, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
pub struct Trim {
    #[arg(value_parser = values::name)]
    topic: String,
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, value_parser = values::position)]
    #[arg(help = format!("The first record to keep: {}", values::POSITION_HELP))]
    before: Position,
    /// Only these partitions
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Show where each partition would start, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    match command {
        Command::Create(arguments) => create(arguments, client, output).await,
        Command::List { internal } => list_topics(internal, client, output).await,
        Command::Describe {
            topic,
            all_settings,
        } => describe(&topic, all_settings, client, output).await,
        Command::Alter(arguments) => alter(arguments, client, output).await,
        Command::Delete { topic, if_exists } => delete(&topic, if_exists, client, output).await,
        Command::Trim(arguments) => trim(arguments, client, output).await,
    }
}

fn replication_factor(topic: &Topic) -> usize {
    topic
        .partitions
        .first()
        .map_or(0, |partition| partition.replica_nodes.len())
}

#[derive(PartialEq, Eq)]
enum Creation {
    Validated,
    Created,
    AlreadyExists,
}

async fn create(arguments: Create, client: &Client, output: Output) -> Outcome {
    let name = &arguments.topic;
    let topic = NewTopic {
        name,
        partitions: arguments.partitions,
        replication_factor: arguments.replication_factor,
        settings: &arguments.set,
    };
    let (creation, partitions) = match client.create_topic(&topic, arguments.dry_run).await {
        Ok(result) if arguments.dry_run => (Creation::Validated, result.num_partitions),
        Ok(result) => (Creation::Created, result.num_partitions),
        Err(error)
            if arguments.if_not_exists && error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS) =>
        {
            (
                Creation::AlreadyExists,
                client.await_topic(name, false).await?.partitions.len() as i32,
            )
        }
        Err(error) => return Err(error.into()),
    };
    let verb = match creation {
        Creation::Validated => "Would create",
        Creation::Created => "Created",
        Creation::AlreadyExists => "Found",
    };
    let created = creation == Creation::Created;
    let result = json!({ "name": name, "partitions": partitions, "created": created });
    output.show(&result, || {
        format!(
            "{verb} topic {name:?} with {}\n",
            count(partitions, "partition")
        )
    })
}

#[derive(Serialize)]
struct Listed {
    name: String,
    partitions: usize,
    replication_factor: usize,
    internal: bool,
    size_bytes: Option<u64>,
}

/// The size of one replica of each partition. `None` if any is unknown, since a partial sum would look like a
/// smaller topic.
fn total_size(topic: &Topic, sizes: &BTreeMap<TopicPartition, u64>) -> Option<u64> {
    let indexes = topic.partitions.iter().map(|it| it.partition_index);
    indexes
        .map(|index| sizes.get(&TopicPartition::new(&topic.name, index)))
        .sum()
}

async fn list_topics(internal: bool, client: &Client, output: Output) -> Outcome {
    let mut topics = client.topics().await?;
    topics.retain(|topic| internal || !topic.internal);
    let (sizes, _) = sizes_and_health(&topics, client).await?;
    let topics: Vec<_> = (topics.into_iter())
        .map(|topic| Listed {
            size_bytes: total_size(&topic, &sizes),
            partitions: topic.partitions.len(),
            replication_factor: replication_factor(&topic),
            internal: topic.internal,
            name: topic.name,
        })
        .collect();
    output.show(&topics, || {
        let row = |topic: &Listed| {
            [
                topic.name.clone(),
                topic.partitions.to_string(),
                topic.replication_factor.to_string(),
                optional(topic.size_bytes.map(ByteSize)),
            ]
        };
        table(
            ["TOPIC", "PARTITIONS", "REPLICAS", "SIZE"],
            topics.iter().map(row),
        )
    })
}

#[derive(Serialize)]
struct Described {
    name: String,
    id: String,
    internal: bool,
    replication_factor: usize,
    size_bytes: Option<u64>,
    partitions: Vec<Partition>,
    settings: Vec<Setting>,
}

/// A partition without a leader, or whose only replica is damaged, has no offsets to show.
#[derive(Serialize)]
struct Partition {
    partition: i32,
    leader: Option<i32>,
    replicas: Vec<i32>,
    in_sync: Vec<i32>,
    start_offset: Option<i64>,
    /// Only for a tiered topic. The records before it are in the object store alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    local_start_offset: Option<i64>,
    end_offset: Option<i64>,
    size_bytes: Option<u64>,
    /// The nodes whose replicas are damaged.
    damaged: Vec<i32>,
}

#[derive(Serialize)]
struct Setting {
    name: String,
    value: Option<String>,
    source: ConfigSource,
}

/// Where a setting's value comes from, as DescribeConfigs reports it (KIP-226).
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
enum ConfigSource {
    Topic,
    Broker,
    Cluster,
    Startup,
    Default,
    Unknown,
}

impl ConfigSource {
    fn from_code(code: i8) -> Self {
        match code {
            1 => Self::Topic,
            2 => Self::Broker,
            3 => Self::Cluster,
            4 => Self::Startup,
            5 => Self::Default,
            _ => Self::Unknown,
        }
    }
}

impl From<ConfigSource> for &str {
    fn from(source: ConfigSource) -> Self {
        match source {
            ConfigSource::Topic => "topic",
            ConfigSource::Broker => "broker",
            ConfigSource::Cluster => "cluster",
            ConfigSource::Startup => "start-up",
            ConfigSource::Default => "default",
            ConfigSource::Unknown => "unknown",
        }
    }
}

/// Asks the live nodes for their health. Warns if one has no controller, since the command's metadata may
/// have come from that node.
async fn health_reports(client: &Client) -> Outcome<Vec<DescribeHealthResponse>> {
    let mut nodes = client.nodes().await?;
    nodes.retain(|node| !node.is_fenced);
    let answers = client.health(&nodes).await.into_values();
    let reports: Vec<_> = answers.flatten().flatten().collect();
    if let Some(report) = reports.iter().find(|it| !it.has_controller) {
        let node = report.node_id;
        warn(format!(
            "node {node} hears no controller, so this may be out of date"
        ));
    }
    Ok(reports)
}

/// By partition, the nodes that report damage to their replica.
fn damaged_replicas(topic: &Topic, reports: &[DescribeHealthResponse]) -> BTreeMap<i32, Vec<i32>> {
    let mut damaged = BTreeMap::<_, Vec<_>>::new();
    for report in reports {
        for replica in report.damaged.iter().filter(|it| it.topic == topic.name) {
            (damaged.entry(replica.partition).or_default()).push(report.node_id);
        }
    }
    damaged
}

/// Both are empty for a user who may not describe the cluster.
async fn sizes_and_health(
    topics: &[Topic],
    client: &Client,
) -> Outcome<(BTreeMap<TopicPartition, u64>, Vec<DescribeHealthResponse>)> {
    if !client.may_on_cluster(Operation::Describe).await {
        return Ok(Default::default());
    }
    let (sizes, reports) = tokio::join!(client.leader_sizes(topics), health_reports(client));
    Ok((sizes, reports?))
}

async fn describe(name: &str, all_settings: bool, client: &Client, output: Output) -> Outcome {
    let topic = client.topic(name).await?;
    let (sizes, reports) = sizes_and_health(std::slice::from_ref(&topic), client).await?;
    let (damaged, mut led) = (damaged_replicas(&topic, &reports), topic.led_partitions());
    // A leader that reports no size for a damaged replica has taken it offline, and would not answer
    // ListOffsets.
    led.retain(|key| sizes.contains_key(key) || !damaged.contains_key(&key.partition));
    let starts = client.offsets(&led, Position::Start).await?;
    let ends = client.offsets(&led, Position::End).await?;
    let settings = client.topic_settings(name).await?;
    let is_tiered = settings.iter().any(|it| {
        it.name == "remote.storage.enable"
            && it
                .value
                .as_ref()
                .is_some_and(|it| it.eq_ignore_ascii_case("true"))
    });
    let local_starts = client
        .offsets(if is_tiered { &led } else { &[] }, Position::LocalStart)
        .await?;
    let partitions = topic.partitions.iter().map(|partition| {
        let key = TopicPartition::new(name, partition.partition_index);
        Partition {
            partition: partition.partition_index,
            leader: Some(partition.leader_id).filter(|id| *id >= 0),
            replicas: partition.replica_nodes.clone(),
            in_sync: partition.isr_nodes.clone(),
            start_offset: starts.get(&key).copied(),
            local_start_offset: local_starts.get(&key).copied(),
            end_offset: ends.get(&key).copied(),
            size_bytes: sizes.get(&key).copied(),
            damaged: damaged.get(&key.partition).cloned().unwrap_or_default(),
        }
    });
    let settings = settings.into_iter().map(|setting| Setting {
        name: setting.name,
        value: setting.value,
        source: ConfigSource::from_code(setting.config_source),
    });
    let described = Described {
        name: name.to_owned(),
        // The id is encoded as Kafka's tools print it.
        id: BASE64_URL_SAFE_NO_PAD.encode(topic.id),
        internal: topic.internal,
        replication_factor: replication_factor(&topic),
        size_bytes: total_size(&topic, &sizes),
        partitions: partitions.collect(),
        settings: settings
            .filter(|setting| all_settings || setting.source == ConfigSource::Topic)
            .collect(),
    };
    output.show(&described, || described.to_text())
}

impl Described {
    fn to_text(&self) -> String {
        let partitions = self.partitions.iter().map(|partition| {
            [
                partition.partition.to_string(),
                optional(partition.leader),
                list(&partition.replicas),
                list(&partition.in_sync),
                optional(partition.start_offset),
                optional(partition.end_offset),
                optional(partition.size_bytes.map(ByteSize)),
                list(&partition.damaged),
            ]
        });
        let mut sections = vec![
            fields([
                ("Topic", self.name.clone()),
                ("Id", self.id.clone()),
                ("Size", optional(self.size_bytes.map(ByteSize))),
            ]),
            table(
                [
                    "PARTITION",
                    "LEADER",
                    "REPLICAS",
                    "IN-SYNC",
                    "START",
                    "END",
                    "SIZE",
                    "DAMAGED",
                ],
                partitions,
            ),
        ];
        if self
            .partitions
            .iter()
            .any(|it| it.local_start_offset.is_some())
        {
            let row = |it: &Partition| {
                let only_tiered = it
                    .local_start_offset
                    .zip(it.start_offset)
                    .map(|(local, start)| local - start);
                [
                    it.partition.to_string(),
                    optional(only_tiered),
                    optional(it.local_start_offset),
                ]
            };
            let rows = table(
                ["PARTITION", "OFFSETS-ONLY-IN-TIER", "LOCAL-START"],
                self.partitions.iter().map(row),
            );
            sections.push(format!(
                "The sizes leave out what is only in the object store.\n{rows}"
            ));
        }
        if !self.settings.is_empty() {
            let row = |setting: &Setting| {
                [
                    setting.name.clone(),
                    optional(setting.value.as_ref()),
                    <&str>::from(setting.source).to_owned(),
                ]
            };
            sections.push(table(
                ["SETTING", "VALUE", "SOURCE"],
                self.settings.iter().map(row),
            ));
        }
        sections.join("\n")
    }
}

async fn alter(arguments: Alter, client: &Client, output: Output) -> Outcome {
    let name = &arguments.topic;
    let set = arguments
        .set
        .into_iter()
        .map(|(name, value)| (name, Some(value)));
    let changes: Vec<_> = set
        .chain(arguments.unset.into_iter().map(|name| (name, None)))
        .collect();
    let apply = async |dry_run| -> Outcome {
        if !changes.is_empty() {
            client
                .change_topic_settings(name, &changes, dry_run)
                .await?;
        }
        if let Some(partitions) = arguments.partitions {
            client.create_partitions(name, partitions, dry_run).await?;
        }
        Ok(())
    };
    // Both requests are validated first, so that an error in the second does not leave the first applied.
    apply(true).await?;
    if !arguments.dry_run {
        apply(false).await?;
    }
    let verb = if arguments.dry_run {
        "Would alter"
    } else {
        "Altered"
    };
    output.show(
        &json!({ "name": name, "altered": !arguments.dry_run }),
        || format!("{verb} topic {name:?}\n"),
    )
}

async fn delete(name: &str, if_exists: bool, client: &Client, output: Output) -> Outcome {
    let deleted = match client.delete_topic(name).await {
        Err(Error::NoSuchTopic(_)) if if_exists => false,
        outcome => outcome.map(|()| true)?,
    };
    let verb = if deleted { "Deleted" } else { "Found no" };
    output.show(&json!({ "name": name, "deleted": deleted }), || {
        format!("{verb} topic {name:?}\n")
    })
}

#[derive(Serialize)]
struct Trimmed {
    partition: i32,
    previous_start_offset: i64,
    start_offset: i64,
}

async fn trim(arguments: Trim, client: &Client, output: Output) -> Outcome {
    let partitions = client
        .topic(&arguments.topic)
        .await?
        .select(&arguments.partition)?;
    let previous = client.offsets(&partitions, Position::Start).await?;
    let mut starts = client.offsets_in_log(&partitions, arguments.before).await?;
    if !arguments.dry_run {
        starts = client.delete_records(&starts).await?;
    }
    let trimmed: Vec<_> = partitions
        .iter()
        .map(|partition| Trimmed {
            partition: partition.partition,
            previous_start_offset: previous[partition],
            start_offset: starts[partition],
        })
        .collect();
    output.show(&trimmed, || {
        let row = |row: &Trimmed| {
            [
                row.partition.into(),
                row.previous_start_offset,
                row.start_offset,
            ]
            .map(|number: i64| number.to_string())
        };
        table(
            ["PARTITION", "PREVIOUS-START", "START"],
            trimmed.iter().map(row),
        )
    })
}
