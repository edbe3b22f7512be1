//! When the cluster version rises, and whom it then refuses.

use ringlane_metadata::ClusterVersion;
use ringlane_protocol::messages::*;
use ringlane_schema::cluster::{MetadataRecordT, VersionRangeT};

use super::*;
use crate::controller::decide::{Member, Quorum};

/// The version once the node has started. None of the nodes sends a heartbeat, so all are fenced.
fn start(draft: &mut Draft, node: i32, is_new: bool) -> Result<ClusterVersion, ControllerResponse> {
    let broker = Broker {
        versions: is_new.then_some(VersionRangeT::OWN),
        ..broker(NodeId(node), 0)
    };
    register(draft, broker, None)?;
    draft.raise_version();
    Ok(draft.image.version())
}

fn old_cluster() -> Draft {
    let mut draft = draft(
        &Image::empty(NodeId(1), Default::default()),
        BTreeSet::new(),
    );
    for node in 1..=3 {
        assert_eq!(start(&mut draft, node, false), Ok(ClusterVersion::V1));
    }
    draft
}

#[test]
fn it_rises_only_when_the_last_start_of_every_node_knows_it() {
    let mut draft = old_cluster();
    for (node, is_new) in [(1, true), (2, true), (1, false), (3, true)] {
        assert_eq!(start(&mut draft, node, is_new), Ok(ClusterVersion::V1));
    }
    assert_eq!(draft.image.outdated_nodes(), [NodeId(1)]);
    let is_unknown_to_the_release = |change: &MetadataRecordT| {
        matches!(
            change,
            MetadataRecordT::Version(_)
                | MetadataRecordT::ClusterSecret(_)
                | MetadataRecordT::Exclusion(_)
        )
    };
    assert!(
        !draft
            .image
            .records()
            .any(|it| is_unknown_to_the_release(&it))
    );

    assert_eq!(start(&mut draft, 1, true), Ok(ClusterVersion::LATEST));
    assert_eq!(restored(&draft.image).version(), ClusterVersion::LATEST);
    for node in [1, 4] {
        let Err(ControllerResponse::ErrorResponse(refusal)) = start(&mut draft, node, false) else {
            panic!("node {node} was not refused");
        };
        assert!(refusal.message.contains("knows only versions 1 to 1"));
    }
}

#[test]
fn a_setting_that_the_release_does_not_know_is_stored_only_once_it_has_risen() {
    let set = |draft: &mut Draft| {
        let configs = vec![IncrementalAlterableConfig {
            name: "auto.rebalance.enable".into(),
            config_operation: 0,
            value: Some("true".into()),
        }];
        let resources = vec![IncrementalAlterConfigsResource {
            resource_type: 4,
            resource_name: String::new(),
            configs,
        }];
        let request = IncrementalAlterConfigsRequest {
            resources,
            ..Default::default()
        };
        draft
            .finish(|it| it.alter_settings(request))
            .responses
            .remove(0)
    };
    let mut draft = old_cluster();
    for node in [1, 2] {
        start(&mut draft, node, true).unwrap();
    }
    assert!(set(&mut draft).error_message.unwrap().contains("[3]"));
    start(&mut draft, 3, true).unwrap();
    assert!(set(&mut draft).error_code.is_ok());
}

#[test]
fn a_retired_old_node_holds_it_back_until_it_has_left_raft() {
    let mut draft = old_cluster();
    for node in [1, 2] {
        assert_eq!(start(&mut draft, node, true), Ok(ClusterVersion::V1));
    }
    draft.finish(|it| {
        it.unregister(UnregisterBrokerRequest {
            broker_id: 3,
            is_forced: false,
        })
    });
    let quorum = |last| Quorum {
        term: 1,
        members: Vec::from_iter((1..=last).map(|id| Member {
            id,
            votes: true,
            last_index: 0,
            heard_at: None,
        })),
    };
    assert_eq!(quorum(3).due_version(&draft.image), None);
    assert_eq!(
        quorum(2).due_version(&draft.image),
        Some(ClusterVersion::V2)
    );
}
