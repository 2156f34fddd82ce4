package bidshade;

import java.lang.ref.WeakReference;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;

/** Hands out workspaces without a lock. In the steady state, each thread reuses its own. */
final class WorkspacePool {
    private final AtomicReference<Workspace[]> all = new AtomicReference<>( // only grows
            addWorkspaces(new Workspace[0], 4 * Runtime.getRuntime().availableProcessors()));
    // A hint only: threads may share a workspace. It is weak, so that a thread does not retain a closed scorer's memory.
    private final ThreadLocal<WeakReference<Workspace>> recent = new ThreadLocal<>();
    private final AtomicInteger cursor = new AtomicInteger(); // advanced only when the hint is missing or busy

    /** Returns a workspace whose model it has changed from null to {@code model}. */
    Workspace claim(Model model) {
        WeakReference<Workspace> hint = recent.get();
        Workspace workspace = hint == null ? null : hint.get();
        if (workspace != null && workspace.tryClaim(model)) {
            return workspace;
        }
        while (true) {
            Workspace[] workspaces = all.get();
            for (int attempt = 0; attempt < workspaces.length; attempt++) {
                workspace = workspaces[Math.floorMod(cursor.getAndIncrement(), workspaces.length)];
                recent.set(new WeakReference<>(workspace));
                if (workspace.tryClaim(model)) {
                    return workspace;
                }
            }
            all.compareAndSet(workspaces, addWorkspaces(workspaces, workspaces.length));
        }
    }

    /** Returns once no call uses {@code model}, which must no longer be the scorer's current one. */
    void waitUntilUnused(Model model) {
        for (Workspace workspace : all.get()) {
            while (workspace.getModel() == model) {
                LockSupport.parkNanos(50_000);
            }
        }
    }

    private static Workspace[] addWorkspaces(Workspace[] existing, int count) {
        Workspace[] workspaces = Arrays.copyOf(existing, existing.length + count);
        for (int index = existing.length; index < workspaces.length; index++) {
            workspaces[index] = new Workspace();
        }
        return workspaces;
    }
}
