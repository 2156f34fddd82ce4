package bidshade;

import java.io.IOException;
import java.nio.file.Path;

/** A snapshot that is unreadable, truncated, corrupt or of another format version. */
public final class SnapshotException extends IOException {
    private static final long serialVersionUID = 1;

    private final Status status;

    SnapshotException(Status status, Path path, int errno) {
        super(status.getMessage() + ": " + path + (status == Status.IO_ERROR ? " (errno " + errno + ")" : ""));
        this.status = status;
    }

    /** Returns the library's error code. */
    public Status getStatus() {
        return status;
    }
}
