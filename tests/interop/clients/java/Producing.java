import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** A producer, and the outcome of each record given to it. */
final class Producing {
    private final KafkaProducer<byte[], byte[]> producer;
    private final List<Future<RecordMetadata>> outcomes = new ArrayList<>();

    Producing(Map<String, Object> settings) {
        this(new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer()));
    }

    Producing(KafkaProducer<byte[], byte[]> producer) {
        this.producer = producer;
    }

    void send(String topic, JsonNode records) throws IOException {
        for (JsonNode fields : records) {
            var record = new ProducerRecord<>(
                    topic,
                    fields.get("partition").asInt(),
                    fields.hasNonNull("timestamp") ? fields.get("timestamp").asLong() : null,
                    fields.get("key").binaryValue(),
                    fields.get("value").binaryValue());
            for (JsonNode header : fields.get("headers")) {
                record.headers().add(header.get("key").asText(), header.get("value").binaryValue());
            }
            outcomes.add(producer.send(record));
        }
    }

    List<Object> close() throws ExecutionException, InterruptedException {
        try (producer) {
            return receipts();
        }
    }

    List<Object> receipts() throws ExecutionException, InterruptedException {
        producer.flush();
        List<Object> receipts = new ArrayList<>();
        for (var outcome : outcomes) {
            RecordMetadata sent = outcome.get();
            receipts.add(Map.of("partition", sent.partition(), "offset", sent.offset(), "timestamp", sent.timestamp()));
        }
        return receipts;
    }
}
