package bidshade;

import com.sun.jna.Native;
import java.lang.ref.Reference;
import java.nio.ByteBuffer;
import java.nio.charset.Charset;
import java.nio.file.Path;

/** A bidshade_model: one loaded snapshot. */
final class Model {
    private static final int MODEL_BYTES = 64;
    private static final Charset PATH_CHARSET = Charset.forName(System.getProperty("sun.jnu.encoding", "UTF-8"));

    private final ByteBuffer memory = Library.allocateBuffer(MODEL_BYTES);
    final long address = Library.getAddress(memory);
    final long version;

    Model(Path path) throws SnapshotException {
        Status status = Status.fromCode(Library.bidshade_open(address, (path + "\0").getBytes(PATH_CHARSET)));
        if (status != Status.OK) {
            throw new SnapshotException(status, path, Native.getLastError());
        }
        version = Library.bidshade_get_model_version(address);
    }

    void close() {
        Library.bidshade_close(address);
        Reference.reachabilityFence(memory);
    }
}
