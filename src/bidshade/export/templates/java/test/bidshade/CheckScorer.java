package bidshade;

import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.LinkedBlockingQueue;

/** Tests errors, reloads and concurrency. The arguments are two snapshot files with different model versions. */
public final class CheckScorer {
    private static final Request REQUEST = new Request(2.4).placement("top").feature("size", "\u6771\u4eac").seed(1);

    private interface Action {
        void run() throws Exception;
    }

    private CheckScorer() {}

    public static void main(String[] arguments) throws Exception {
        List<byte[]> contents = new ArrayList<>();
        List<Result> expected = new ArrayList<>();
        for (String argument : arguments) {
            contents.add(Files.readAllBytes(Path.of(argument)));
            try (Scorer scorer = Scorer.open(Path.of(argument))) {
                expected.add(scorer.bid(REQUEST));
                checkZeroIsNotAbsent(scorer);
                checkInvalidRequests(scorer);
            }
        }
        checkEqual(expected.size() == 2 && expected.get(0).modelVersion() != expected.get(1).modelVersion(), true);
        checkClaimedModelIsAwaited(Path.of(arguments[0]));
        Path directory = Files.createTempDirectory("bidshade"), path = directory.resolve("model.snapshot");
        try {
            checkEqual(expectThrows(SnapshotException.class, () -> Scorer.open(directory)).getStatus(), Status.IO_ERROR);
            checkBidsDuringReloadsAndClose(path, contents, expected);
            checkWatch(path, contents, expected);
        } finally {
            Files.deleteIfExists(path);
            Files.delete(directory);
        }
        System.out.println("all checks passed");
    }

    private static void checkEqual(Object actual, Object expected) {
        if (!actual.equals(expected)) {
            throw new AssertionError("got " + actual + ", expected " + expected);
        }
    }

    private static <T extends Exception> T expectThrows(Class<T> type, Action action) {
        try {
            action.run();
        } catch (Exception error) {
            checkEqual(error.getClass(), type);
            return type.cast(error);
        }
        throw new AssertionError("expected " + type);
    }

    private static Future<Void> startThread(Runnable task) {
        FutureTask<Void> future = new FutureTask<>(task, null);
        Thread thread = new Thread(future);
        thread.setDaemon(true);
        thread.start();
        return future;
    }

    private static void checkZeroIsNotAbsent(Scorer scorer) {
        checkEqual(scorer.bid(new Request(1000).auction(Auction.SECOND_PRICE)).price(), 1000.0);
        checkEqual(scorer.bid(new Request(1000).auction(Auction.SECOND_PRICE).currentBid(0)).price(), 0.0);
        checkEqual(scorer.bid(new Request(1000).pace(0)).price(), 0.0);
        checkEqual(scorer.bid(new Request(1000).maxBid(0)).price(), 0.0);
        checkEqual(scorer.bid(new Request(1000).maxShade(0)).price(), 1000.0);
    }

    private static void checkInvalidRequests(Scorer scorer) {
        Map.of(
                        new Request(-1), Status.INVALID_VALUE,
                        new Request(2).currentBid(Double.NaN), Status.INVALID_CURRENT_BID,
                        new Request(2).timestamp(Double.NaN), Status.INVALID_TIMESTAMP,
                        new Request(2).pace(Double.NaN), Status.INVALID_PACE,
                        new Request(2).minBid(Double.NaN), Status.INVALID_LIMITS,
                        new Request(2).maxBid(Double.NaN), Status.INVALID_LIMITS,
                        new Request(2).maxShade(Double.NaN), Status.INVALID_LIMITS,
                        new Request(2).winRate(Double.NaN), Status.INVALID_WIN_RATE,
                        new Request(2).placement("x".repeat((1 << 20) + 1)), Status.INVALID_PLACEMENT,
                        new Request(2).feature("a", "b").feature("a", 1), Status.INVALID_FEATURES)
                .forEach((request, status) -> {
                    checkEqual(expectThrows(BidshadeException.class, () -> scorer.bid(request)).getStatus(), status);
                    List<Result> results = scorer.bidBatch(List.of(request, REQUEST));
                    checkEqual(results.get(0).status(), status);
                    checkEqual(results.get(1), scorer.bid(REQUEST));
                });
        Exception error = expectThrows(BidshadeException.class, () -> scorer.bid(new Request(2).pace(65)));
        checkEqual(error.getMessage(), "pace must be from 0 to 64");
    }

    private static void checkClaimedModelIsAwaited(Path path) throws Exception {
        Model model = new Model(path);
        WorkspacePool pool = new WorkspacePool();
        List<Workspace> claimed = new ArrayList<>();
        while (claimed.size() < 12 * Runtime.getRuntime().availableProcessors()) { // makes the pool grow
            claimed.add(pool.claim(model));
        }
        checkEqual(Set.copyOf(claimed).size(), claimed.size());
        Future<Void> waiter = startThread(() -> pool.waitUntilUnused(model));
        for (Workspace workspace : claimed) {
            Thread.yield();
            checkEqual(waiter.isDone(), false);
            workspace.release();
        }
        waiter.get();
        model.close();
    }

    private static void bidUntilClosed(Scorer scorer, List<Result> expected) {
        List<Request> batch = Collections.nCopies(2 * Workspace.CHUNK_SIZE, REQUEST);
        expectThrows(IllegalStateException.class, () -> {
            for (; ; Thread.yield()) {
                checkEqual(expected.contains(scorer.bid(REQUEST)), true);
                Set<Result> results = Set.copyOf(scorer.bidBatch(batch));
                checkEqual(results.size() == 1 && expected.containsAll(results), true);
            }
        });
    }

    private static void checkBidsDuringReloadsAndClose(Path path, List<byte[]> contents, List<Result> expected)
            throws Exception {
        byte[] content = contents.get(0), corrupt = content.clone();
        corrupt[corrupt.length - 1] ^= 1;
        Map<Status, byte[]> invalidFiles = Map.of(
                Status.TRUNCATED_SNAPSHOT, Arrays.copyOf(content, content.length - 8),
                Status.NOT_A_SNAPSHOT, "garbage".repeat(1000).getBytes(),
                Status.CORRUPT_SNAPSHOT, corrupt);
        Scorer scorer = Scorer.open(Files.write(path, content));
        List<Future<Void>> bidders = new ArrayList<>();
        while (bidders.size() < 4) {
            bidders.add(startThread(() -> bidUntilClosed(scorer, expected)));
        }
        for (int round = 0; round < 20; round++) {
            Files.write(path, contents.get(round % 2));
            scorer.reload();
            for (Map.Entry<Status, byte[]> entry : invalidFiles.entrySet()) {
                Files.write(path, entry.getValue());
                checkEqual(expectThrows(SnapshotException.class, scorer::reload).getStatus(), entry.getKey());
                checkEqual(scorer.bid(REQUEST), expected.get(round % 2));
            }
        }
        scorer.close();
        for (Future<Void> bidder : bidders) {
            bidder.get();
        }
        expectThrows(IllegalStateException.class, scorer::reload);
        expectThrows(IllegalStateException.class, scorer::getModelVersion);
        expectThrows(IllegalStateException.class, () -> scorer.predictWinProbability(REQUEST, 1));
        scorer.close();
    }

    private static void checkWatch(Path path, List<byte[]> contents, List<Result> expected) throws Exception {
        Scorer scorer = Scorer.open(Files.write(path, contents.get(0)).getParent());
        BlockingQueue<SnapshotException> errors = new LinkedBlockingQueue<>();
        Future<Void> watcher = scorer.watch(Duration.ofMillis(1), errors::add);
        try (FileChannel file = FileChannel.open(path, StandardOpenOption.WRITE)) {
            file.truncate(file.size() - 8);
        }
        checkEqual(errors.take().getStatus(), Status.TRUNCATED_SNAPSHOT);
        checkEqual(scorer.bid(REQUEST), expected.get(0));
        Files.move(Files.write(path.resolveSibling("next"), contents.get(1)), path, StandardCopyOption.ATOMIC_MOVE);
        while (scorer.getModelVersion() != expected.get(1).modelVersion()) {
            Thread.sleep(1);
        }
        checkEqual(scorer.bid(REQUEST), expected.get(1));
        scorer.close();
        watcher.get();
    }
}
