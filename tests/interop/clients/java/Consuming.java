import com.fasterxml.jackson.databind.JsonNode;
import java.time.Duration;
import java.util.Arrays;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A consumer in a thread of its own, which reports all that it sees as events. */
final class Consuming implements ConsumerRebalanceListener {
    private static final Map<String, Class<?>> ASSIGNORS =
            Map.of("range", RangeAssignor.class, "cooperative-sticky", CooperativeStickyAssignor.class);

    private final JsonNode request;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final Thread thread = new Thread(this::run);
    private volatile boolean stopping;

    private Consuming(JsonNode request) {
        this.request = request;
        var settings = Driver.settings(request);
        if (request.has("assignor")) {
            settings.put("partition.assignment.strategy", List.of(ASSIGNORS.get(request.get("assignor").asText())));
        }
        consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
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
        boolean inGroup = !request.has("offsets");
        try {
            if (inGroup) {
                subscribe();
            } else {
                assign();
            }
            while (!stopping) {
                consumer.poll(Duration.ofMillis(20)).forEach(this::emitRecord);
            }
        } catch (RuntimeException error) {
            emit("error", Driver.describe(error));
        } finally {
            // An orderly close sits out the fetch that is waiting at the broker, but a member must say goodbye.
            consumer.close(CloseOptions.timeout(inGroup ? Duration.ofSeconds(30) : Duration.ZERO));
        }
    }

    private void subscribe() {
        if (request.has("topics")) {
            consumer.subscribe(request.get("topics").valueStream().map(JsonNode::asText).toList(), this);
        } else if (request.has("assignor")) {
            consumer.subscribe(Pattern.compile(request.get("pattern").asText()), this);
        } else {
            // In the consumer protocol the broker does the matching.
            consumer.subscribe(new SubscriptionPattern(request.get("pattern").asText()), this);
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        emitPartitions("assigned", partitions);
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        emitPartitions("revoked", partitions);
    }

    private void emitPartitions(String event, Collection<TopicPartition> partitions) {
        emit(event, partitions.stream().map(each -> List.of(each.topic(), each.partition())).toList());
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
