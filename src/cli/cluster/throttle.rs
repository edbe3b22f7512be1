//! Kafka's four replication throttle settings (KIP-73): two rates on each node, and two lists of throttled
//! replicas on each topic.

use std::collections::{BTreeMap, BTreeSet};

use ringlane_client::{Assignment, Client};

use crate::Outcome;

const RATES: [&str; 2] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
];
const REPLICAS: [&str; 2] = [
    "leader.replication.throttled.replicas",
    "follower.replication.throttled.replicas",
];

/// `sources` has the replicas that each partition has now.
pub async fn set(
    client: &Client,
    rate: u64,
    sources: &Assignment,
    targets: &Assignment,
) -> Outcome {
    // The lists are replaced whole, so they must go on naming a topic's other moves.
    let moves = client.reassignments().await?.into_iter();
    let mut all: Assignment = moves
        .map(|(partition, ongoing)| (partition, ongoing.target))
        .collect();
    all.retain(|moving, _| {
        targets
            .keys()
            .any(|partition| partition.topic == moving.topic)
    });
    all.extend(targets.clone());

    let mut lists = BTreeMap::<&str, [Vec<String>; 2]>::new();
    for (partition, target) in &all {
        let source = sources.get(partition).map_or(&[][..], Vec::as_slice);
        let [leaders, followers] = lists.entry(&partition.topic).or_default();
        let entry = |node: &i32| format!("{}:{node}", partition.partition);
        leaders.extend(source.iter().map(entry));
        followers.extend(
            target
                .iter()
                .filter(|node| !source.contains(node))
                .map(entry),
        );
    }
    set_rates(client, Some(rate)).await?;
    let changes = lists.into_iter().map(|(topic, lists)| {
        let settings = REPLICAS.into_iter().zip(lists);
        (
            topic,
            settings
                .map(|(name, list)| (name.to_owned(), Some(list.join(","))))
                .collect(),
        )
    });
    Ok(client.change_settings_of_topics(changes).await?)
}

/// Removes the throttles, except those that a reassignment still under way needs.
pub async fn clear(client: &Client, topics: impl IntoIterator<Item = &str>) -> Outcome {
    let (moves, mut topics) = (client.reassignments().await?, BTreeSet::from_iter(topics));
    topics.retain(|topic| moves.keys().all(|moving| moving.topic != *topic));
    let unset = REPLICAS.map(|name| (name.to_owned(), None));
    let changes = topics.into_iter().map(|topic| (topic, unset.to_vec()));
    client.change_settings_of_topics(changes).await?;
    if moves.is_empty() {
        set_rates(client, None).await?;
    }
    Ok(())
}

async fn set_rates(client: &Client, rate: Option<u64>) -> Outcome {
    let changes = RATES.map(|name| (name.to_owned(), rate.map(|rate| rate.to_string())));
    for node in client.nodes().await? {
        match client.change_node_settings(node.broker_id, &changes).await {
            // Kafka cannot change the settings of a node that is down.
            Err(_) if node.is_fenced => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
