import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The transactional producers, by the ids that the harness gives them. */
final class Transacting {
    private final Map<String, KafkaProducer<byte[], byte[]>> producers = new HashMap<>();

    Object perform(JsonNode request) throws Exception {
        String id = request.get("producer").asText();
        var producer = producers.get(id);
        switch (request.get("step").asText()) {
            case "open" -> producers.put(id, open(request));
            case "begin" -> producer.beginTransaction();
            case "write" -> {
                var writing = new Producing(producer);
                writing.send(request.get("topic").asText(), request.get("records"));
                return writing.receipts();
            }
            case "end" -> end(producer, request);
            case "close" -> producers.remove(id).close(Duration.ZERO);
            case "copy" -> copy(request);
            default -> throw new IllegalArgumentException("unknown step " + request.get("step"));
        }
        return null;
    }

    private static KafkaProducer<byte[], byte[]> open(JsonNode request) {
        var bytes = new ByteArraySerializer();
        var producer = new KafkaProducer<>(Driver.settings(request), bytes, bytes);
        try {
            producer.initTransactions();
        } catch (RuntimeException error) {
            producer.close(Duration.ZERO);
            throw error;
        }
        return producer;
    }

    private static void end(KafkaProducer<byte[], byte[]> producer, JsonNode request) {
        if (request.get("commit").asBoolean()) {
            producer.commitTransaction();
        } else {
            producer.abortTransaction();
        }
    }

    private static void copy(JsonNode request) {
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", request.get("bootstrap").asText(),
                "group.id", request.get("group").asText(),
                "auto.offset.reset", "earliest",
                "enable.auto.commit", false,
                "isolation.level", "read_committed",
                "max.poll.records", 1);
        var bytes = new ByteArrayDeserializer();
        try (var producer = open(request);
                var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
            consumer.subscribe(List.of(request.get("source").asText()));
            producer.beginTransaction();
            Map<TopicPartition, OffsetAndMetadata> positions = new HashMap<>();
            for (int left = request.get("count").asInt(); left > 0; ) {
                var polled = consumer.poll(Duration.ofMillis(100));
                for (var got : polled) {
                    producer.send(new ProducerRecord<>(request.get("topic").asText(), 0, got.key(), got.value()));
                }
                positions.putAll(polled.nextOffsets());
                left -= polled.count();
            }
            producer.flush();
            producer.sendOffsetsToTransaction(positions, consumer.groupMetadata());
            end(producer, request);
        }
    }
}
