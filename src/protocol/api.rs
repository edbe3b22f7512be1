//! The table of APIs: their keys, versions and message types.

use std::fmt;
use std::ops::RangeInclusive;

use super::Wire;
use super::messages::*;

/// A request body, tied to its API and its response.
pub trait Request: Wire {
    const KEY: ApiKey;
    /// The versions that the codec knows, which a broker need not all serve.
    const VERSIONS: RangeInclusive<i16>;
    type Response: Wire;
}

/// Hands the table to another macro. Columns: key, name, Kafka 4.4's stable versions, the first
/// flexible version, and the message types.
#[macro_export]
macro_rules! with_apis {
    ($consumer:ident) => {
        $consumer! {
            0 Produce, 3..=13, Some(9), ProduceRequest => ProduceResponse;
            1 Fetch, 4..=18, Some(12), FetchRequest => FetchResponse;
            2 ListOffsets, 1..=11, Some(6), ListOffsetsRequest => ListOffsetsResponse;
            3 Metadata, 0..=13, Some(9), MetadataRequest => MetadataResponse;
            8 OffsetCommit, 2..=10, Some(8), OffsetCommitRequest => OffsetCommitResponse;
            9 OffsetFetch, 1..=10, Some(6), OffsetFetchRequest => OffsetFetchResponse;
            10 FindCoordinator, 0..=6, Some(3), FindCoordinatorRequest => FindCoordinatorResponse;
            11 JoinGroup, 0..=9, Some(6), JoinGroupRequest => JoinGroupResponse;
            12 Heartbeat, 0..=4, Some(4), HeartbeatRequest => HeartbeatResponse;
            13 LeaveGroup, 0..=5, Some(4), LeaveGroupRequest => LeaveGroupResponse;
            14 SyncGroup, 0..=5, Some(4), SyncGroupRequest => SyncGroupResponse;
            15 DescribeGroups, 0..=6, Some(5), DescribeGroupsRequest => DescribeGroupsResponse;
            16 ListGroups, 0..=5, Some(3), ListGroupsRequest => ListGroupsResponse;
            17 SaslHandshake, 0..=1, None, SaslHandshakeRequest => SaslHandshakeResponse;
            18 ApiVersions, 0..=5, Some(3), ApiVersionsRequest => ApiVersionsResponse;
            19 CreateTopics, 2..=7, Some(5), CreateTopicsRequest => CreateTopicsResponse;
            20 DeleteTopics, 1..=6, Some(4), DeleteTopicsRequest => DeleteTopicsResponse;
            21 DeleteRecords, 0..=2, Some(2), DeleteRecordsRequest => DeleteRecordsResponse;
            22 InitProducerId, 0..=5, Some(2), InitProducerIdRequest => InitProducerIdResponse;
            23 OffsetForLeaderEpoch, 2..=4, Some(4), OffsetForLeaderEpochRequest => OffsetForLeaderEpochResponse;
            24 AddPartitionsToTxn, 0..=5, Some(3), AddPartitionsToTxnRequest => AddPartitionsToTxnResponse;
            25 AddOffsetsToTxn, 0..=4, Some(3), AddOffsetsToTxnRequest => AddOffsetsToTxnResponse;
            26 EndTxn, 0..=5, Some(3), EndTxnRequest => EndTxnResponse;
            27 WriteTxnMarkers, 1..=2, Some(1), WriteTxnMarkersRequest => WriteTxnMarkersResponse;
            28 TxnOffsetCommit, 0..=6, Some(3), TxnOffsetCommitRequest => TxnOffsetCommitResponse;
            29 DescribeAcls, 1..=3, Some(2), DescribeAclsRequest => DescribeAclsResponse;
            30 CreateAcls, 1..=3, Some(2), CreateAclsRequest => CreateAclsResponse;
            31 DeleteAcls, 1..=3, Some(2), DeleteAclsRequest => DeleteAclsResponse;
            32 DescribeConfigs, 1..=4, Some(4), DescribeConfigsRequest => DescribeConfigsResponse;
            33 AlterConfigs, 0..=2, Some(2), AlterConfigsRequest => AlterConfigsResponse;
            34 AlterReplicaLogDirs, 1..=2, Some(2), AlterReplicaLogDirsRequest => AlterReplicaLogDirsResponse;
            35 DescribeLogDirs, 1..=5, Some(2), DescribeLogDirsRequest => DescribeLogDirsResponse;
            36 SaslAuthenticate, 0..=2, Some(2), SaslAuthenticateRequest => SaslAuthenticateResponse;
            37 CreatePartitions, 0..=3, Some(2), CreatePartitionsRequest => CreatePartitionsResponse;
            42 DeleteGroups, 0..=3, Some(2), DeleteGroupsRequest => DeleteGroupsResponse;
            43 ElectLeaders, 0..=2, Some(2), ElectLeadersRequest => ElectLeadersResponse;
            44 IncrementalAlterConfigs, 0..=1, Some(1), IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse;
            45 AlterPartitionReassignments, 0..=1, Some(0), AlterPartitionReassignmentsRequest => AlterPartitionReassignmentsResponse;
            46 ListPartitionReassignments, 0..=0, Some(0), ListPartitionReassignmentsRequest => ListPartitionReassignmentsResponse;
            47 OffsetDelete, 0..=0, None, OffsetDeleteRequest => OffsetDeleteResponse;
            48 DescribeClientQuotas, 0..=1, Some(1), DescribeClientQuotasRequest => DescribeClientQuotasResponse;
            49 AlterClientQuotas, 0..=1, Some(1), AlterClientQuotasRequest => AlterClientQuotasResponse;
            50 DescribeUserScramCredentials, 0..=0, Some(0), DescribeUserScramCredentialsRequest => DescribeUserScramCredentialsResponse;
            51 AlterUserScramCredentials, 0..=0, Some(0), AlterUserScramCredentialsRequest => AlterUserScramCredentialsResponse;
            55 DescribeQuorum, 0..=2, Some(0), DescribeQuorumRequest => DescribeQuorumResponse;
            60 DescribeCluster, 0..=2, Some(0), DescribeClusterRequest => DescribeClusterResponse;
            61 DescribeProducers, 0..=0, Some(0), DescribeProducersRequest => DescribeProducersResponse;
            64 UnregisterBroker, 0..=0, Some(0), UnregisterBrokerRequest => UnregisterBrokerResponse;
            65 DescribeTransactions, 0..=0, Some(0), DescribeTransactionsRequest => DescribeTransactionsResponse;
            66 ListTransactions, 0..=2, Some(0), ListTransactionsRequest => ListTransactionsResponse;
            68 ConsumerGroupHeartbeat, 0..=1, Some(0), ConsumerGroupHeartbeatRequest => ConsumerGroupHeartbeatResponse;
            69 ConsumerGroupDescribe, 0..=1, Some(0), ConsumerGroupDescribeRequest => ConsumerGroupDescribeResponse;
            74 ListConfigResources, 0..=1, Some(0), ListConfigResourcesRequest => ListConfigResourcesResponse;
            75 DescribeTopicPartitions, 0..=0, Some(0), DescribeTopicPartitionsRequest => DescribeTopicPartitionsResponse;
            76 ShareGroupHeartbeat, 1..=1, Some(0), ShareGroupHeartbeatRequest => ShareGroupHeartbeatResponse;
            77 ShareGroupDescribe, 1..=1, Some(0), ShareGroupDescribeRequest => ShareGroupDescribeResponse;
            78 ShareFetch, 1..=2, Some(0), ShareFetchRequest => ShareFetchResponse;
            79 ShareAcknowledge, 1..=2, Some(0), ShareAcknowledgeRequest => ShareAcknowledgeResponse;
            90 DescribeShareGroupOffsets, 0..=1, Some(0), DescribeShareGroupOffsetsRequest => DescribeShareGroupOffsetsResponse;
            91 AlterShareGroupOffsets, 0..=0, Some(0), AlterShareGroupOffsetsRequest => AlterShareGroupOffsetsResponse;
            92 DeleteShareGroupOffsets, 0..=0, Some(0), DeleteShareGroupOffsetsRequest => DeleteShareGroupOffsetsResponse;
        }
    };
}

macro_rules! define_apis {
    ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(i16)]
        pub enum ApiKey {
            $($name = $code,)*
        }

        impl ApiKey {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn from_code(code: i16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }

            /// The versions that the codec knows.
            pub const fn versions(self) -> RangeInclusive<i16> {
                match self {
                    $(Self::$name => $versions,)*
                }
            }

            const fn first_flexible_version(self) -> Option<i16> {
                match self {
                    $(Self::$name => $flexible,)*
                }
            }
        }

        $(impl Request for $request {
            const KEY: ApiKey = ApiKey::$name;
            const VERSIONS: RangeInclusive<i16> = $versions;
            type Response = $response;
        })*
    };
}

macro_rules! define_with_own_apis {
    ($($kafkas:tt)*) => {
        define_apis! {
            $($kafkas)*
            10000 ReadShareState, 0..=0, Some(0), ReadShareStateRequest => ReadShareStateResponse;
            10001 WriteShareState, 0..=0, Some(0), WriteShareStateRequest => WriteShareStateResponse;
            10002 InspectQueues, 0..=0, Some(0), InspectQueuesRequest => InspectQueuesResponse;
            10003 DescribeLoad, 0..=0, Some(0), DescribeLoadRequest => DescribeLoadResponse;
            10004 BackupStep, 0..=0, Some(0), BackupStepRequest => BackupStepResponse;
            10005 MirrorStep, 0..=0, Some(0), MirrorStepRequest => MirrorStepResponse;
            11000 DescribeHealth, 0..=0, Some(0), DescribeHealthRequest => DescribeHealthResponse;
            11001 DescribeTraffic, 0..=0, Some(0), DescribeTrafficRequest => DescribeTrafficResponse;
            11002 DescribeBackup, 0..=0, Some(0), DescribeBackupRequest => DescribeBackupResponse;
            11003 DescribeMirrors, 0..=0, Some(0), DescribeMirrorsRequest => DescribeMirrorsResponse;
            11004 AlterMirror, 0..=0, Some(0), AlterMirrorRequest => AlterMirrorResponse;
            11005 CallRegistry, 0..=0, Some(0), CallRegistryRequest => CallRegistryResponse;
        }
    };
}
with_apis!(define_with_own_apis);

impl ApiKey {
    pub const fn code(self) -> i16 {
        self as i16
    }

    pub const fn is_kafka_api(self) -> bool {
        self.code() < Self::ReadShareState.code()
    }

    /// Whether the API is Ringlane's own, for its commands.
    pub const fn is_for_commands(self) -> bool {
        self.code() >= Self::DescribeHealth.code()
    }

    /// Whether the API is Ringlane's own, for its nodes alone.
    pub const fn is_between_nodes(self) -> bool {
        !self.is_kafka_api() && !self.is_for_commands()
    }

    /// Whether `version` has compact lengths and tagged fields (KIP-482).
    pub fn is_flexible(self, version: i16) -> bool {
        self.first_flexible_version()
            .is_some_and(|first| version >= first)
    }
}

impl fmt::Display for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
