package bidshade;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.BasicFileAttributes;
import java.nio.file.attribute.FileTime;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;

/**
 * Bids from a snapshot. All methods are thread-safe. Scoring takes no lock and never waits for a reload. After
 * {@link #close}, every other method throws {@link IllegalStateException}.
 *
 * <pre>{@code
 * try (Scorer scorer = Scorer.open(Path.of("models"))) {
 *     double price = scorer.bid(new Request(2.40).placement("top").maxBid(2.0)).price();
 * }
 * }</pre>
 */
public final class Scorer implements AutoCloseable {
    private final Path path;
    private final WorkspacePool workspaces = new WorkspacePool();
    private final CountDownLatch closed = new CountDownLatch(1);
    private final Object reloadLock = new Object(); // serializes reload and close, and guards loadedFile
    private FileState loadedFile; // the snapshot file just before it was last loaded
    private volatile Model current; // null after close

    private Scorer(Path path) throws SnapshotException {
        this.path = path;
        loadedFile = readFileState();
        current = new Model(path);
    }

    /** Loads and verifies a snapshot file, or the model.snapshot of a directory. */
    public static Scorer open(Path path) throws SnapshotException {
        return new Scorer(path.toAbsolutePath());
    }

    /**
     * Returns the price for one auction.
     *
     * @throws BidshadeException if the request is invalid
     */
    public Result bid(Request request) {
        Result result;
        Workspace workspace = acquireWorkspace();
        try {
            workspace.bid(List.of(request));
            result = workspace.decodeResult(0);
        } finally {
            workspace.release();
        }
        if (result.status() != Status.OK) {
            throw new BidshadeException(result.status());
        }
        return result;
    }

    /**
     * Returns one result for each request, all from one snapshot. An invalid request does not throw or stop the
     * others: its {@link Result#status} has the error.
     */
    public List<Result> bidBatch(List<Request> requests) {
        List<Result> results = new ArrayList<>(requests.size());
        Workspace workspace = acquireWorkspace();
        try {
            for (int start = 0; start < requests.size(); start += Workspace.CHUNK_SIZE) {
                int count = Math.min(Workspace.CHUNK_SIZE, requests.size() - start);
                workspace.bid(requests.subList(start, start + count));
                for (int index = 0; index < count; index++) {
                    results.add(workspace.decodeResult(index));
                }
            }
            return results;
        } finally {
            workspace.release();
        }
    }

    /**
     * Returns the probability that a CPM {@code price} wins the auction and is served.
     *
     * @throws BidshadeException if an argument is invalid, or the policy does not model the win probability
     */
    public double predictWinProbability(Request request, double price) {
        Workspace workspace = acquireWorkspace();
        try {
            return workspace.predictWinProbability(request, price);
        } finally {
            workspace.release();
        }
    }

    /** Returns the version of the current snapshot. To log the version of a bid, use {@link Result#modelVersion}. */
    public long getModelVersion() {
        return getCurrentModel().version;
    }

    /**
     * Loads the path given to {@link #open} again and switches to it. Calls in progress finish on the previous
     * snapshot, which is then unmapped.
     *
     * @throws SnapshotException if the file cannot be loaded, in which case the previous snapshot stays in use
     */
    public void reload() throws SnapshotException {
        synchronized (reloadLock) {
            getCurrentModel();
            FileState file = readFileState(); // before loading, so that the next poll detects a concurrent write
            replaceModel(new Model(path));
            loadedFile = file;
        }
    }

    /**
     * Starts a daemon thread that polls the snapshot file, and reloads it when its identity, size or modification
     * time has changed. A failed reload is retried at each poll.
     *
     * @param interval the time between polls
     * @param onError receives a failure once for each state of the file; an exception that it throws goes to the
     *     thread's uncaught exception handler, and polling continues
     * @return a future that completes after {@link #close}; cancel it to stop polling earlier
     */
    public Future<Void> watch(Duration interval, Consumer<? super SnapshotException> onError) {
        Objects.requireNonNull(onError, "onError");
        if (interval.isNegative() || interval.isZero()) {
            throw new IllegalArgumentException("interval must be positive, got " + interval);
        }
        getCurrentModel();
        long intervalNanos = interval.toNanos();
        CompletableFuture<Void> future = new CompletableFuture<>();
        Thread thread = new Thread(() -> pollSnapshot(intervalNanos, onError, future), "bidshade-watch");
        thread.setDaemon(true);
        thread.start();
        return future;
    }

    /** Waits for the calls in progress, unmaps the snapshot and stops polling. Closing again has no effect. */
    @Override
    public void close() {
        synchronized (reloadLock) {
            if (current != null) {
                replaceModel(null);
                closed.countDown();
            }
        }
    }

    private Model getCurrentModel() {
        Model model = current;
        if (model == null) {
            throw new IllegalStateException("the scorer is closed");
        }
        return model;
    }

    /** Returns a workspace whose model stays mapped until the workspace is released. */
    private Workspace acquireWorkspace() {
        while (true) {
            Model model = getCurrentModel();
            Workspace workspace = workspaces.claim(model);
            // If the model is still current after the claim, replaceModel will see the claim and wait for it.
            if (current == model) {
                return workspace;
            }
            workspace.release();
        }
    }

    private void replaceModel(Model model) {
        Model previous = current;
        current = model;
        workspaces.waitUntilUnused(previous);
        previous.close();
    }

    private void pollSnapshot(
            long intervalNanos, Consumer<? super SnapshotException> onError, CompletableFuture<Void> future) {
        FileState reportedFile = null;
        try {
            while (!closed.await(intervalNanos, TimeUnit.NANOSECONDS) && !future.isDone()) {
                FileState file = readFileState();
                try {
                    reloadIfChanged(file);
                    reportedFile = null;
                } catch (SnapshotException error) {
                    if (!file.equals(reportedFile)) {
                        reportedFile = file;
                        reportError(onError, error);
                    }
                }
            }
            future.complete(null);
        } catch (InterruptedException | RuntimeException | Error error) {
            future.completeExceptionally(error);
        }
    }

    private void reloadIfChanged(FileState file) throws SnapshotException {
        synchronized (reloadLock) {
            if (current != null && !file.equals(loadedFile)) {
                reload();
            }
        }
    }

    private static void reportError(Consumer<? super SnapshotException> onError, SnapshotException error) {
        try {
            onError.accept(error);
        } catch (RuntimeException callbackError) {
            Thread thread = Thread.currentThread();
            thread.getUncaughtExceptionHandler().uncaughtException(thread, callbackError);
        }
    }

    private FileState readFileState() {
        try {
            Path file = Files.isDirectory(path) ? path.resolve("model.snapshot") : path;
            BasicFileAttributes attributes = Files.readAttributes(file, BasicFileAttributes.class);
            return new FileState(attributes.fileKey(), attributes.size(), attributes.lastModifiedTime());
        } catch (IOException error) {
            return new FileState(null, -1, null); // loading it reports the cause
        }
    }

    private record FileState(Object key, long size, FileTime modificationTime) {}
}
