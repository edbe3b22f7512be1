//! Turns on automatic rebalancing, with intervals so short that one fault is enough to move a node's
//! replicas.

use std::rc::Rc;

use ringlane_protocol::messages::*;

use super::client::Client;
use super::cluster::{Cluster, eventually};

const SETTINGS: [(&str, &str); 3] = [
    ("auto.rebalance.enable", "true"),
    ("auto.rebalance.interval.ms", "500"),
    ("auto.rebalance.node.gone.ms", "1000"),
];

pub async fn turn_on(cluster: &Rc<Cluster>) {
    let set = |(name, value): (&str, &str)| IncrementalAlterableConfig {
        name: name.into(),
        value: Some(value.into()),
        ..Default::default()
    };
    let request = IncrementalAlterConfigsRequest {
        resources: vec![IncrementalAlterConfigsResource {
            resource_type: 4,
            resource_name: String::new(),
            configs: SETTINGS.map(set).into(),
        }],
        validate_only: false,
    };
    let client = &mut Client::new(cluster);
    eventually("rebalancing to be turned on", async || {
        let response = client.call_any(&request).await?;
        response.responses[0].error_code.is_ok().then_some(())
    })
    .await;
}
