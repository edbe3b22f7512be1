import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Works off a topic with stock share consumers, and prints how many records a second the broker confirmed.
 *
 * <p>Arguments: bootstrap, topic, group, consumers, the topic's records, and milliseconds to warm up and to measure.
 */
public final class QueueLoad {
    private static final AtomicLong CONFIRMED = new AtomicLong();
    private static final AtomicLong DELIVERED_AGAIN = new AtomicLong();

    private QueueLoad() {}

    public static void main(String[] arguments) throws InterruptedException {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> fail(error));
        Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0], "group.id", arguments[2]);
        for (int i = 0; i < Integer.parseInt(arguments[3]); i++) {
            new Thread(() -> consume(settings, arguments[1])).start();
        }
        // The end of the topic is left out, since consumers run dry there.
        long records = Long.parseLong(arguments[4]) * 19 / 20;
        await(1, 60_000);
        await(records / 2, Long.parseLong(arguments[5]));
        long before = CONFIRMED.get();
        long started = System.nanoTime();
        await(records, Long.parseLong(arguments[6]));
        double rate = (CONFIRMED.get() - before) * 1e9 / (System.nanoTime() - started);
        System.out.println("{\"rate\": " + rate + ", \"delivered_again\": " + DELIVERED_AGAIN + "}");
        Runtime.getRuntime().halt(0);
    }

    private static void await(long records, long patienceMs) throws InterruptedException {
        long deadline = System.nanoTime() + patienceMs * 1_000_000;
        while (CONFIRMED.get() < records && System.nanoTime() < deadline) {
            Thread.sleep(5);
        }
    }

    private static void consume(Map<String, Object> settings, String topic) {
        var bytes = new ByteArrayDeserializer();
        try (var consumer = new KafkaShareConsumer<>(settings, bytes, bytes)) {
            consumer.setAcknowledgementCommitCallback((offsets, error) -> {
                if (error != null) {
                    fail(error);
                }
                offsets.values().forEach(each -> CONFIRMED.addAndGet(each.size()));
            });
            consumer.subscribe(List.of(topic));
            while (true) {
                // Each poll accepts what the last one returned.
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    if (record.deliveryCount().orElseThrow() > 1) {
                        DELIVERED_AGAIN.incrementAndGet();
                    }
                }
            }
        }
    }

    private static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
