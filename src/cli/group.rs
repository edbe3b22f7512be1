//! `ringlane group`.

use std::collections::{BTreeMap, BTreeSet};

use clap::{ArgGroup, Args, Subcommand};
use ringlane_client::{Client, Error, GroupMember, Position, TopicPartition};
use ringlane_protocol::messages::lag;
use serde::Serialize;
use serde_json::json;

use super::output::{Output, count, fields, optional, table};
use super::{Outcome, redrive, share_group, values};

#[derive(Subcommand)]
pub enum Command {
    /// List the groups
    List,
    /// Show a group's members, and its offset and lag in each partition, or the counts of its queues
    Describe {
        #[arg(value_parser = values::name)]
        group: String,
    },
    /// Change the settings of a group, which need not exist yet
    Alter(Alter),
    /// Send a share group's dead letters back to their topics
    Redrive(redrive::Arguments),
    /// Move the offsets of a group that has no members
    Reset(Reset),
    /// Delete a group that has no members, and its offsets
    Delete {
        #[arg(value_parser = values::name)]
        group: String,
        /// Succeed if there is no such group
        #[arg(long)]
        if_exists: bool,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
pub struct Alter {
    #[arg(value_parser = values::name)]
    group: String,
    /// A group setting, such as share.ordering=key; may be repeated
    #[arg(long, alias = "config", group = "change", value_name = "NAME=VALUE", value_parser = values::setting)]
    set: Vec<(String, String)>,
    /// A setting to return to its default; may be repeated
    #[arg(long, group = "change", value_name = "NAME")]
    unset: Vec<String>,
}

#[derive(Args)]
pub struct Reset {
    #[arg(value_parser = values::name)]
    group: String,
    #[arg(long, value_name = "POSITION", allow_hyphen_values = true, value_parser = values::position)]
    #[arg(help = format!("The next record to read: {}", values::POSITION_HELP))]
    to: Position,
    /// Only these topics [default: those in which the group has offsets]
    #[arg(short, long, value_delimiter = ',', value_parser = values::name)]
    topic: Vec<String>,
    /// Only these partitions
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(command: Command, client: &Client, output: Output) -> Outcome {
    match command {
        Command::List => list(client, output).await,
        Command::Describe { group } => describe(&group, client, output).await,
        Command::Alter(arguments) => alter(arguments, client, output).await,
        Command::Redrive(arguments) => redrive::run(arguments, client, output).await,
        Command::Reset(arguments) => reset(arguments, client, output).await,
        Command::Delete { group, if_exists } => delete(&group, if_exists, client, output).await,
    }
}

#[derive(Serialize)]
struct Listed {
    name: String,
    protocol: String,
    state: String,
}

async fn list(client: &Client, output: Output) -> Outcome {
    let groups = client.groups().await?.into_iter().map(|group| Listed {
        name: group.group_id,
        protocol: group.group_type.to_lowercase(),
        state: group.group_state,
    });
    let groups: Vec<_> = groups.collect();
    output.show(&groups, || {
        let row = |group: &Listed| [&group.name, &group.protocol, &group.state].map(String::clone);
        table(["GROUP", "PROTOCOL", "STATE"], groups.iter().map(row))
    })
}

#[derive(Serialize)]
struct Described {
    name: String,
    protocol: &'static str,
    state: String,
    assignor: String,
    /// The sum over the partitions that have one.
    lag: i64,
    members: Vec<Member>,
    partitions: Vec<Partition>,
}

#[derive(Serialize)]
pub(super) struct Member {
    id: String,
    instance_id: Option<String>,
    client_id: String,
    host: String,
    partitions: usize,
}

impl From<GroupMember> for Member {
    fn from(member: GroupMember) -> Self {
        Self {
            id: member.id,
            instance_id: member.instance_id,
            client_id: member.client_id,
            host: member.host,
            partitions: member.partitions.len(),
        }
    }
}

pub(super) fn members_table(members: &[Member]) -> Option<String> {
    let rows = members.iter().map(|member| {
        [
            member.id.clone(),
            optional(member.instance_id.as_ref()),
            member.client_id.clone(),
            member.host.clone(),
            member.partitions.to_string(),
        ]
    });
    (!members.is_empty())
        .then(|| table(["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"], rows))
}

#[derive(Serialize)]
struct Partition {
    topic: String,
    partition: i32,
    committed_offset: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    member: Option<String>,
}

async fn describe(name: &str, client: &Client, output: Output) -> Outcome {
    let group = client.group(name).await?;
    if group.is_share() {
        return share_group::describe(name, group, client, output).await;
    }
    let committed = client.committed(name).await?;
    let owners: BTreeMap<_, _> = (group.members.iter())
        .flat_map(|member| {
            member
                .partitions
                .iter()
                .map(|partition| (partition, &member.id))
        })
        .collect();
    let known: BTreeSet<_> = committed.keys().chain(owners.keys().copied()).collect();
    // A group's offsets can outlive their topic, and a partition can lack a leader.
    let mut led = Vec::new();
    for topic in known
        .iter()
        .map(|partition| &partition.topic)
        .collect::<BTreeSet<_>>()
    {
        match client.topic(topic).await {
            Err(Error::NoSuchTopic(_)) => {}
            topic => led.extend(
                topic?
                    .led_partitions()
                    .into_iter()
                    .filter(|led| known.contains(led)),
            ),
        }
    }
    let starts = client.offsets(&led, Position::Start).await?;
    let ends = client.offsets(&led, Position::End).await?;
    let partitions = known.iter().map(|&partition| {
        let (committed_offset, end_offset) = (
            committed.get(partition).copied(),
            ends.get(partition).copied(),
        );
        Partition {
            topic: partition.topic.clone(),
            partition: partition.partition,
            committed_offset,
            end_offset,
            lag: end_offset
                .zip(committed_offset)
                .map(|(end, committed)| lag(committed, starts[partition], end)),
            member: owners.get(partition).map(|&id| id.clone()),
        }
    });
    let partitions: Vec<_> = partitions.collect();
    let members = group.members.into_iter().map(Member::from);
    let described = Described {
        name: name.to_owned(),
        protocol: group.protocol.name(),
        state: group.state,
        assignor: group.assignor,
        lag: partitions
            .iter()
            .filter_map(|partition| partition.lag)
            .sum(),
        members: members.collect(),
        partitions,
    };
    output.show(&described, || described.to_text())
}

impl Described {
    fn to_text(&self) -> String {
        let mut sections = vec![fields([
            ("Group", self.name.clone()),
            ("Protocol", self.protocol.to_owned()),
            ("State", self.state.clone()),
            ("Assignor", self.assignor.clone()),
            ("Members", self.members.len().to_string()),
            ("Lag", self.lag.to_string()),
        ])];
        sections.extend(members_table(&self.members));
        if !self.partitions.is_empty() {
            let rows = self.partitions.iter().map(|partition| {
                [
                    partition.topic.clone(),
                    partition.partition.to_string(),
                    optional(partition.committed_offset),
                    optional(partition.end_offset),
                    optional(partition.lag),
                    optional(partition.member.as_ref()),
                ]
            });
            sections.push(table(
                ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "MEMBER"],
                rows,
            ));
        }
        sections.join("\n")
    }
}

async fn alter(Alter { group, set, unset }: Alter, client: &Client, output: Output) -> Outcome {
    let set = set.into_iter().map(|(name, value)| (name, Some(value)));
    let changes: Vec<_> = set
        .chain(unset.into_iter().map(|name| (name, None)))
        .collect();
    client.change_group_settings(&group, &changes).await?;
    output.show(&json!({ "name": group, "altered": true }), || {
        format!("Altered group {group:?}\n")
    })
}

#[derive(Serialize)]
struct ResetRow {
    topic: String,
    partition: i32,
    previous_offset: Option<i64>,
    offset: i64,
}

async fn reset(arguments: Reset, client: &Client, output: Output) -> Outcome {
    let name = &arguments.group;
    let (members, is_share) = match client.group(name).await {
        // With topics named, this is how a new group is given its first offsets.
        Err(Error::NoSuchGroup(_)) if !arguments.topic.is_empty() => (0, false),
        group => group.map(|it| (it.members.len(), it.is_share()))?,
    };
    if members > 0 {
        return Err(format!(
            "group {name:?} has {}: stop its consumers first",
            count(members, "member")
        )
        .into());
    }
    let previous = match is_share {
        true => (client.share_partitions(name).await?.into_iter())
            .map(|(partition, state)| (partition, state.start_offset))
            .collect(),
        false => client.committed(name).await?,
    };
    let mut topics: BTreeSet<_> = arguments.topic.iter().collect();
    if topics.is_empty() {
        topics.extend(previous.keys().map(|partition| &partition.topic));
    }
    if topics.is_empty() {
        return Err(format!("group {name:?} has no offsets: name a topic with --topic").into());
    }
    let mut partitions: Vec<TopicPartition> = Vec::new();
    for topic in topics {
        partitions.extend(client.topic(topic).await?.select(&arguments.partition)?);
    }
    let offsets = client.offsets_in_log(&partitions, arguments.to).await?;
    match is_share {
        _ if arguments.dry_run => {}
        true => client.reset_share_partitions(name, &offsets).await?,
        false => client.commit(name, &offsets).await?,
    }
    let rows = offsets.into_iter().map(|(partition, offset)| ResetRow {
        previous_offset: previous.get(&partition).copied(),
        topic: partition.topic,
        partition: partition.partition,
        offset,
    });
    let rows: Vec<_> = rows.collect();
    output.show(&rows, || {
        let row = |row: &ResetRow| {
            [
                row.topic.clone(),
                row.partition.to_string(),
                optional(row.previous_offset),
                row.offset.to_string(),
            ]
        };
        table(
            ["TOPIC", "PARTITION", "PREVIOUS", "OFFSET"],
            rows.iter().map(row),
        )
    })
}

async fn delete(name: &str, if_exists: bool, client: &Client, output: Output) -> Outcome {
    let deleted = match client.delete_group(name).await {
        Err(Error::NoSuchGroup(_)) if if_exists => false,
        outcome => outcome.map(|()| true)?,
    };
    let verb = if deleted { "Deleted" } else { "Found no" };
    output.show(&json!({ "name": name, "deleted": deleted }), || {
        format!("{verb} group {name:?}\n")
    })
}
