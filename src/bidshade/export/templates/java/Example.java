// An example bidder. In the exported directory:
//   javac -cp /usr/share/java/jna.jar -d classes java/src/bidshade/*.java java/Example.java
//   java -cp /usr/share/java/jna.jar:classes -Djna.library.path=. Example .

import bidshade.Request;
import bidshade.Result;
import bidshade.Scorer;
import bidshade.SnapshotException;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;

public final class Example {
    public static void main(String[] arguments) throws SnapshotException {
        if (arguments.length != 1) {
            System.err.println("usage: Example SNAPSHOT_OR_DIRECTORY");
            System.exit(2);
        }
        try (Scorer scorer = Scorer.open(Path.of(arguments[0]))) { // share one Scorer between all threads
            scorer.watch(Duration.ofSeconds(10), error -> System.err.println("keeping the previous snapshot: " + error));

            Result result = scorer.bid(new Request(2.40)
                    .floor(0.30)
                    .placement("top")
                    .feature("exchange", "adx1")
                    .feature("viewability", 0.25)
                    .timestamp(Instant.now())
                    .maxBid(2.0));
            if (result.hasBid()) {
                System.out.println("bid " + result.price() + " CPM, model version " + result.modelVersion());
            } else {
                System.out.println("no bid");
            }
        }
    }
}
