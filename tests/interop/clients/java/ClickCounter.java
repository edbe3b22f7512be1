import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.StateRestoreListener;

/**
 * A Kafka Streams application that counts clicks by their user's region and by minute.
 *
 * <p>Its arguments are settings, as NAME=VALUE. Its topics are named after its application.id.
 */
public final class ClickCounter implements StateRestoreListener {
    private ClickCounter() {}

    public static void main(String[] arguments) {
        var settings = new Properties();
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        // Without a cache every click yields a count, so that one too many or too few shows.
        settings.put("statestore.cache.max.bytes", 0);
        for (String argument : arguments) {
            String[] nameAndValue = argument.split("=", 2);
            settings.put(nameAndValue[0], nameAndValue[1]);
        }
        var streams = new KafkaStreams(topology(settings.getProperty("application.id")), settings);
        streams.setGlobalStateRestoreListener(new ClickCounter());
        streams.setStateListener((state, before) -> {
            if (state == KafkaStreams.State.PENDING_ERROR) {
                // Late enough for the cause to be logged.
                new Thread(() -> {
                    streams.close(Duration.ofSeconds(5));
                    Runtime.getRuntime().halt(1);
                }).start();
            }
        });
        streams.start();
    }

    private static Topology topology(String name) {
        var builder = new StreamsBuilder();
        builder.<String, String>stream(name + "-clicks")
                .selectKey((click, user) -> user)
                .join(builder.<String, String>table(name + "-regions"), (user, region) -> region)
                .groupBy((user, region) -> region)
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofDays(1)))
                .count()
                .toStream()
                .map((minute, count) -> KeyValue.pair(minute.key() + "@" + minute.window().start(), count.toString()))
                .to(name + "-counts");
        return builder.build();
    }

    @Override
    public void onRestoreStart(TopicPartition changelog, String store, long start, long end) {}

    @Override
    public void onBatchRestored(TopicPartition changelog, String store, long end, long count) {}

    @Override
    public void onRestoreEnd(TopicPartition changelog, String store, long count) {
        System.out.println("restored " + count + " records from " + changelog);
    }
}
