import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.consumer.OffsetOutOfRangeException;
import org.apache.kafka.common.errors.ApiException;
import org.apache.kafka.common.protocol.Errors;

/** Serves the harness's requests with Apache Kafka's Java client. */
public final class Driver {
    private static final ObjectMapper JSON = new ObjectMapper();

    private final Map<String, Consuming> consumers = new HashMap<>();
    private final Sharing sharing = new Sharing();
    private final Transacting transacting = new Transacting();
    private Producing producer;

    private Driver() {}

    public static void main(String[] arguments) throws IOException {
        var driver = new Driver();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            try {
                write(object("result", driver.perform(JSON.readTree(line))));
            } catch (Exception error) {
                write(object("error", describe(error)));
            }
        }
        System.exit(0);
    }

    private Object perform(JsonNode request) throws Exception {
        switch (request.get("op").asText()) {
            case "open_producer" -> producer = new Producing(settings(request));
            case "send" -> producer.send(request.get("topic").asText(), request.get("records"));
            case "close_producer" -> {
                return producer.close();
            }
            case "transact" -> {
                return transacting.perform(request);
            }
            case "start_consumer" -> consumers.put(request.get("consumer").asText(), Consuming.start(request));
            case "stop_consumer" -> consumers.remove(request.get("consumer").asText()).stop();
            default -> {
                boolean shares = request.get("op").asText().startsWith("share_");
                return shares ? sharing.perform(request) : Administering.perform(request);
            }
        }
        return null;
    }

    static Map<String, Object> settings(JsonNode request) {
        Map<String, Object> settings = new HashMap<>(strings(request.path("settings")));
        settings.put("bootstrap.servers", request.get("bootstrap").asText());
        return settings;
    }

    static Map<String, String> strings(JsonNode object) {
        Map<String, String> strings = new HashMap<>();
        object.properties().forEach(field -> strings.put(field.getKey(), field.getValue().asText(null)));
        return strings;
    }

    /** Like Map.of, but values may be null. */
    static Map<Object, Object> object(Object... namesAndValues) {
        Map<Object, Object> object = new HashMap<>();
        for (int i = 0; i < namesAndValues.length; i += 2) {
            object.put(namesAndValues[i], namesAndValues[i + 1]);
        }
        return object;
    }

    static Object describe(Exception error) {
        error.printStackTrace();
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            if (cause instanceof OffsetOutOfRangeException) {
                return object("code", Errors.OFFSET_OUT_OF_RANGE.code(), "message", cause.toString());
            }
            if (cause instanceof ApiException) {
                return object("code", Errors.forException(cause).code(), "message", cause.toString());
            }
        }
        return object("code", null, "message", error.toString());
    }

    static synchronized void write(Object message) {
        try {
            System.out.writeBytes(JSON.writeValueAsBytes(message));
            System.out.println();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
