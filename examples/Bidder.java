// Example client for Java 17 or later, with a timeout. Usage: java Bidder.java http://127.0.0.1:8000 2.40 1.68
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

public class Bidder {
    /** The price is null for no bid. After a timeout or an error, the price is the current bid and the id is null. */
    public record Bid(String id, Double price) {}

    // The standard library has no JSON support. Replace these patterns and `toJsonString` with a JSON library.
    private static final Pattern ID_PATTERN = Pattern.compile("\"id\":\"([\\w-]+)\"");
    private static final Pattern PRICE_PATTERN = Pattern.compile("\"price\":([0-9.eE+-]+)");

    private final HttpClient client = HttpClient.newHttpClient();
    private final String baseUrl;

    public Bidder(String baseUrl) {
        this.baseUrl = baseUrl;
    }

    public Bid requestBid(double value, double currentBid, String placement, Duration timeout) throws InterruptedException {
        var body = "{\"value\":" + value + ",\"current_bid\":" + currentBid + ",\"placement\":" + toJsonString(placement) + "}";
        try {
            var response = post("/v1/bid", body, timeout);
            var id = ID_PATTERN.matcher(response);
            var price = PRICE_PATTERN.matcher(response);
            return id.find() && price.find() ? new Bid(id.group(1), Double.valueOf(price.group(1))) : new Bid(null, null);
        } catch (IOException error) {
            return new Bid(null, currentBid);
        }
    }

    /** Sends a bid's outcome; call it outside the bidding path. It is idempotent, so retry if it throws. */
    public void sendFeedback(Bid bid, boolean won) throws IOException, InterruptedException {
        if (bid.id() != null) {
            post("/v1/feedback", "{\"id\":" + toJsonString(bid.id()) + ",\"won\":" + won + "}", Duration.ofSeconds(5));
        }
    }

    private String post(String path, String body, Duration timeout) throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(baseUrl + path)).POST(HttpRequest.BodyPublishers.ofString(body));
        var apiKey = System.getenv("BIDSHADE_API_KEY");
        if (apiKey != null) {
            request.header("Authorization", "Bearer " + apiKey);
        }
        // HttpRequest.timeout covers only the response headers, so the timeout is applied to the future instead.
        var future = client.sendAsync(request.build(), HttpResponse.BodyHandlers.ofString());
        try {
            var response = future.get(timeout.toNanos(), TimeUnit.NANOSECONDS);
            if (response.statusCode() != 200) {
                throw new IOException("POST " + path + " returned HTTP " + response.statusCode() + ", expected 200");
            }
            return response.body();
        } catch (ExecutionException | TimeoutException error) {
            future.cancel(true);
            throw new IOException(error);
        }
    }

    private static String toJsonString(String text) {
        return text.chars().mapToObj(codeUnit -> String.format("\\u%04x", codeUnit)).collect(Collectors.joining("", "\"", "\""));
    }

    public static void main(String[] arguments) throws Exception {
        var bidder = new Bidder(arguments[0]);
        var timeout = Duration.ofMillis(arguments.length > 3 ? Long.parseLong(arguments[3]) : 1000);
        var bid = bidder.requestBid(Double.parseDouble(arguments[1]), Double.parseDouble(arguments[2]), "front-top", timeout);
        bidder.sendFeedback(bid, true);
        System.out.println(bid.price());
    }
}
