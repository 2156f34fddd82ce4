package bidshade;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/**
 * Checks test-vectors.jsonl against model.snapshot. In the exported directory:
 *
 * <pre>
 * javac -cp /usr/share/java/jna.jar -d classes java/{src,test}/bidshade/*.java
 * java -cp /usr/share/java/jna.jar:classes -Djna.library.path=. bidshade.CheckVectors .
 * </pre>
 */
public final class CheckVectors {
    private CheckVectors() {}

    public static void main(String[] arguments) throws IOException {
        Path directory = Path.of(arguments.length > 0 ? arguments[0] : ".");
        List<Request> requests = new ArrayList<>();
        List<Result> results = new ArrayList<>();
        try (Scorer scorer = Scorer.open(directory)) {
            for (String line : Files.readAllLines(directory.resolve("test-vectors.jsonl"))) {
                Map<String, Object> vector = new JsonParser(line).parseObject();
                Request request = createRequest(vector);
                Result result = scorer.bid(request);
                requests.add(request);
                results.add(result);
                Limit limit = vector.get("binding_limit") instanceof String name ? parseEnum(Limit.class, name) : Limit.NONE;
                double price = vector.get("price") instanceof Double number ? number : 0;
                checkEqual(results.size(), "price", result.price(), price);
                checkEqual(results.size(), "binding_limit", result.bindingLimit(), limit);
                if (vector.get("win_probability") instanceof Double expected) {
                    checkEqual(results.size(), "win_probability", scorer.predictWinProbability(request, price), expected);
                }
            }
            List<Result> batchResults = scorer.bidBatch(requests);
            for (int index = 0; index < results.size(); index++) {
                checkEqual(index + 1, "the batch's result", batchResults.get(index), results.get(index));
            }
        }
        if (results.isEmpty()) {
            throw new AssertionError("test-vectors.jsonl is empty");
        }
        System.out.println(results.size() + " vectors match");
    }

    private static void checkEqual(int lineNumber, String name, Object actual, Object expected) {
        if (!actual.equals(expected)) {
            throw new AssertionError("line " + lineNumber + ": " + name + " is " + actual + ", expected " + expected);
        }
    }

    private static <T extends Enum<T>> T parseEnum(Class<T> type, Object name) {
        return Enum.valueOf(type, ((String) name).toUpperCase(Locale.ROOT).replace('-', '_'));
    }

    private static Request createRequest(Map<String, Object> vector) {
        Request request = new Request((Double) vector.get("value"));
        vector.forEach((key, field) -> {
            switch (key) {
                case "floor" -> request.floor((Double) field);
                case "current_bid" -> request.currentBid((Double) field);
                case "timestamp" -> request.timestamp((Double) field);
                case "pace" -> request.pace((Double) field);
                case "min_bid" -> request.minBid((Double) field);
                case "max_bid" -> request.maxBid((Double) field);
                case "max_shade" -> request.maxShade((Double) field);
                case "win_rate" -> request.winRate((Double) field);
                case "seed" -> request.seed(((Double) field).longValue()); // seeds are at most 2^52
                case "placement" -> request.placement((String) field);
                case "campaign" -> request.campaign((String) field);
                case "auction" -> request.auction(parseEnum(Auction.class, field));
                case "goal" -> request.goal(parseEnum(Goal.class, field), (Double) vector.getOrDefault("goal_target", 0.0));
                case "features" -> ((Map<?, ?>) field).forEach((name, value) -> {
                    if (value instanceof Double number) {
                        request.feature((String) name, number);
                    } else {
                        request.feature((String) name, (String) value);
                    }
                });
                default -> {}
            }
        });
        return request;
    }

    /** Parses the JSON that vectors use: objects, strings, numbers and null. The JDK has no JSON parser. */
    private static final class JsonParser {
        private final String text;
        private int index;

        JsonParser(String text) {
            this.text = text;
        }

        Map<String, Object> parseObject() {
            Map<String, Object> object = new LinkedHashMap<>();
            for (index++; skipSeparators() != '}'; ) {
                object.put(parseString(), parseValue());
            }
            index++;
            return object;
        }

        private char skipSeparators() {
            while (" ,:".indexOf(text.charAt(index)) >= 0) {
                index++;
            }
            return text.charAt(index);
        }

        private Object parseValue() {
            char first = skipSeparators();
            if (first == '{' || first == '"') {
                return first == '{' ? parseObject() : parseString();
            }
            int start = index;
            while (",}".indexOf(text.charAt(index)) < 0) {
                index++;
            }
            return first == 'n' ? null : Double.valueOf(text.substring(start, index));
        }

        private String parseString() {
            StringBuilder string = new StringBuilder();
            for (index++; text.charAt(index) != '"'; index++) {
                if (text.charAt(index) != '\\') {
                    string.append(text.charAt(index));
                } else if (text.charAt(++index) == 'u') {
                    string.append((char) Integer.parseInt(text, index + 1, index + 5, 16));
                    index += 4;
                } else {
                    string.append("\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(text.charAt(index))));
                }
            }
            index++;
            return string.toString();
        }
    }
}
