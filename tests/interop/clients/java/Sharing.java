import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListShareGroupOffsetsSpec;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Share consumers, which act only when told to, and the administration of their groups. */
final class Sharing {
    private final Map<String, KafkaShareConsumer<byte[], byte[]>> consumers = new HashMap<>();
    /** What each consumer's last poll returned. */
    private final Map<String, List<ConsumerRecord<byte[], byte[]>>> polled = new HashMap<>();

    Object perform(JsonNode request) throws Exception {
        String id = request.path("consumer").asText();
        switch (request.get("op").asText()) {
            case "share_open" -> {
                var bytes = new ByteArrayDeserializer();
                consumers.put(id, new KafkaShareConsumer<>(Driver.settings(request), bytes, bytes));
                consumers.get(id).subscribe(request.get("topics").valueStream().map(JsonNode::asText).toList());
            }
            case "share_poll" -> {
                polled.put(id, new ArrayList<>());
                consumers.get(id).poll(Duration.ofMillis(request.get("timeout_ms").asLong())).forEach(polled.get(id)::add);
                return polled.get(id).stream().map(Sharing::describe).toList();
            }
            case "share_acknowledge" -> acknowledge(id, request.get("verdicts"));
            case "share_close" -> {
                polled.remove(id);
                consumers.remove(id).close();
            }
            default -> {
                try (Admin admin = Admin.create(Driver.settings(request))) {
                    return administer(admin, request);
                }
            }
        }
        return null;
    }

    private void acknowledge(String id, JsonNode verdicts) {
        var consumer = consumers.get(id);
        for (int i = 0; i < verdicts.size(); i++) {
            if (!verdicts.get(i).isNull()) {
                var type = AcknowledgeType.valueOf(verdicts.get(i).asText().toUpperCase(Locale.ROOT));
                consumer.acknowledge(polled.get(id).get(i), type);
            }
        }
        for (var failure : consumer.commitSync(Duration.ofSeconds(20)).values()) {
            if (failure.isPresent()) {
                throw failure.get();
            }
        }
    }

    private static Object describe(ConsumerRecord<byte[], byte[]> record) {
        var headers = Arrays.stream(record.headers().toArray())
                .map(header -> Driver.object("key", header.key(), "value", header.value()))
                .toList();
        return Driver.object(
                "topic", record.topic(),
                "partition", record.partition(),
                "offset", record.offset(),
                "timestamp", record.timestamp(),
                "key", record.key(),
                "value", record.value(),
                "headers", headers,
                "delivery", record.deliveryCount().orElseThrow());
    }

    private static Object administer(Admin admin, JsonNode request) throws Exception {
        String group = request.get("group").asText();
        String topic = request.path("topic").asText();
        return switch (request.get("op").asText()) {
            case "share_describe" -> {
                var described = admin.describeShareGroups(List.of(group)).all().get().get(group);
                var members = described.members().stream().map(member -> member.assignment().topicPartitions().size());
                yield Map.of("state", described.groupState().toString(), "members", members.toList());
            }
            case "share_offsets" -> {
                Map<Integer, Object> offsets = new HashMap<>();
                var listed = admin.listShareGroupOffsets(Map.of(group, new ListShareGroupOffsetsSpec()));
                listed.partitionsToOffsetInfo(group).get().forEach((where, found) -> {
                    if (found != null) {
                        offsets.put(where.partition(), List.of(found.startOffset(), found.lag().orElse(-1L)));
                    }
                });
                yield offsets;
            }
            case "share_alter_offset" -> {
                var offsets = Map.of(new TopicPartition(topic, 0), request.get("offset").asLong());
                yield admin.alterShareGroupOffsets(group, offsets).all().get();
            }
            case "share_delete_offsets" -> admin.deleteShareGroupOffsets(group, Set.of(topic)).all().get();
            case "share_delete" -> admin.deleteShareGroups(List.of(group)).all().get();
            default -> throw new IllegalArgumentException("unknown operation " + request.get("op"));
        };
    }
}
