import com.fasterxml.jackson.databind.JsonNode;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.CreateTopicsOptions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;

/** One administrative request. */
record Administering(Admin admin, JsonNode request) {
    static Object perform(JsonNode request) throws Exception {
        try (Admin admin = Admin.create(Driver.settings(request))) {
            return new Administering(admin, request).dispatch();
        }
    }

    private Object dispatch() throws Exception {
        return switch (text("op")) {
            case "create_topic" -> createTopic();
            case "list_topics" -> admin.listTopics().names().get();
            case "list_offset" -> listOffset();
            default -> throw new IllegalArgumentException("unknown operation " + text("op"));
        };
    }

    private String text(String field) {
        return request.get(field).asText();
    }

    private boolean validateOnly() {
        return request.path("validate_only").asBoolean();
    }

    private Object createTopic() throws Exception {
        var topic = new NewTopic(
                text("topic"),
                Optional.ofNullable(request.get("partitions")).map(JsonNode::asInt),
                Optional.ofNullable(request.get("replicas")).map(JsonNode::shortValue));
        topic.configs(Driver.strings(request.path("configs")));
        return admin.createTopics(List.of(topic), new CreateTopicsOptions().validateOnly(validateOnly())).all().get();
    }

    private Object listOffset() throws Exception {
        OffsetSpec spec = switch (text("timestamp")) {
            case "-1" -> OffsetSpec.latest();
            case "-2" -> OffsetSpec.earliest();
            case "-3" -> OffsetSpec.maxTimestamp();
            default -> OffsetSpec.forTimestamp(request.get("timestamp").asLong());
        };
        var partition = new TopicPartition(text("topic"), 0);
        var found = admin.listOffsets(Map.of(partition, spec)).partitionResult(partition).get();
        return Map.of("offset", found.offset(), "timestamp", found.timestamp());
    }
}
