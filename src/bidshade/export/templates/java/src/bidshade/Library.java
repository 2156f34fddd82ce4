package bidshade;

import com.sun.jna.Native;
import com.sun.jna.Pointer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** The functions of bidshade.h. Pointers are longs, which JNA passes without conversion; both targets are 64-bit. */
final class Library {
    static {
        Native.register(Library.class, "bidshade");
    }

    private Library() {}

    static native int bidshade_open(long model, byte[] path);

    static native void bidshade_close(long model);

    static native long bidshade_get_model_version(long model);

    static native void bidshade_init_workspace(long workspace, long seed);

    static native int bidshade_bid_batch(long model, long workspace, long requests, long count, long results);

    static native int bidshade_predict_win_probability(
            long model, long workspace, long request, double price, long probability);

    static native String bidshade_get_status_message(int status);

    /** Returns zeroed native memory, which is freed when the buffer becomes unreachable. */
    static ByteBuffer allocateBuffer(int byteCount) {
        return ByteBuffer.allocateDirect(byteCount).order(ByteOrder.nativeOrder());
    }

    static long getAddress(ByteBuffer buffer) {
        return Pointer.nativeValue(Native.getDirectBufferPointer(buffer));
    }
}
