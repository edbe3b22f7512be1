import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A consumer in a thread of its own, which reports all that it sees as events. */
final class Consuming {
    private final JsonNode request;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final Thread thread = new Thread(this::run);
    private volatile boolean stopping;

    private Consuming(JsonNode request) {
        this.request = request;
        consumer = new KafkaConsumer<>(
                Driver.settings(request), new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    static Consuming start(JsonNode request) {
        var consuming = new Consuming(request);
        consuming.thread.start();
        return consuming;
    }

    void stop() throws InterruptedException {
        stopping = true;
        thread.join();
    }

    private void run() {
        try {
            assign();
            while (!stopping) {
                consumer.poll(Duration.ofMillis(20)).forEach(this::emitRecord);
            }
        } catch (RuntimeException error) {
            emit("error", Driver.describe(error));
        } finally {
            // An orderly close would sit out the fetch that is waiting at the broker.
            consumer.close(CloseOptions.timeout(Duration.ZERO));
        }
    }

    private void assign() {
        Map<TopicPartition, Long> starts = new HashMap<>();
        for (var start : request.get("offsets").properties()) {
            var partition = new TopicPartition(request.get("topic").asText(), Integer.parseInt(start.getKey()));
            starts.put(partition, start.getValue().asLong());
        }
        consumer.assign(starts.keySet());
        starts.forEach(consumer::seek);
    }

    private void emitRecord(ConsumerRecord<byte[], byte[]> record) {
        var headers = Arrays.stream(record.headers().toArray())
                .map(header -> Driver.object("key", header.key(), "value", header.value()))
                .toList();
        emit("record", Driver.object(
                "topic", record.topic(),
                "partition", record.partition(),
                "offset", record.offset(),
                "timestamp", record.timestamp(),
                "log_append_time", record.timestampType().name.equals("LogAppendTime"),
                "key", record.key(),
                "value", record.value(),
                "headers", headers));
    }

    private void emit(String event, Object data) {
        Driver.write(Map.of("consumer", request.get("consumer"), "event", event, "data", data));
    }
}
