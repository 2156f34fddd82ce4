package bidshade;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.security.SecureRandom;
import java.util.List;
import java.util.concurrent.atomic.AtomicReferenceArray;

/** The native memory that one call uses exclusively, and the encoding of the structs of bidshade.h. */
final class Workspace {
    /** The maximum number of requests in one native call. It bounds the memory of a workspace. */
    static final int CHUNK_SIZE = 32;

    private static final int WORKSPACE_BYTES = 32_768, REQUEST_BYTES = 144, RESULT_BYTES = 24, STRING_BYTES = 16;
    // `memory` holds a bidshade_workspace, the results and then the requests.
    private static final int RESULTS_OFFSET = WORKSPACE_BYTES;
    private static final int REQUESTS_OFFSET = RESULTS_OFFSET + CHUNK_SIZE * RESULT_BYTES;
    private static final int MODEL_INDEX = 32;
    private static final Limit[] LIMITS = Limit.values();
    private static final SecureRandom SEEDS = new SecureRandom();

    // Only MODEL_INDEX is used; the other elements prevent false sharing. It is null while the workspace is idle.
    // Setting it claims the workspace and, as a hazard pointer, keeps that model mapped.
    private final AtomicReferenceArray<Model> claim = new AtomicReferenceArray<>(2 * MODEL_INDEX);
    private ByteBuffer memory; // null until the first use
    private long address;
    private ByteBuffer strings; // the bidshade_feature arrays, then all text
    private long stringsAddress;
    private int textOffset;

    boolean tryClaim(Model model) {
        return claim.compareAndSet(MODEL_INDEX, null, model);
    }

    Model getModel() {
        return claim.get(MODEL_INDEX);
    }

    void release() {
        claim.setRelease(MODEL_INDEX, null);
    }

    /** Scores at most CHUNK_SIZE requests. Read their results with {@link #decodeResult}. */
    void bid(List<Request> requests) {
        encodeRequests(requests);
        Library.bidshade_bid_batch(
                getModel().address, address, address + REQUESTS_OFFSET, requests.size(), address + RESULTS_OFFSET);
    }

    Result decodeResult(int index) {
        int offset = RESULTS_OFFSET + index * RESULT_BYTES;
        Status status = Status.fromCode(memory.getInt(offset + 16));
        Limit limit = LIMITS[memory.getInt(offset + 20)];
        return new Result(memory.getDouble(offset), limit, memory.getLong(offset + 8), status);
    }

    double predictWinProbability(Request request, double price) {
        encodeRequests(List.of(request));
        Status status = Status.fromCode(Library.bidshade_predict_win_probability(
                getModel().address, address, address + REQUESTS_OFFSET, price, address + RESULTS_OFFSET));
        if (status != Status.OK) {
            throw new BidshadeException(status);
        }
        return memory.getDouble(RESULTS_OFFSET);
    }

    private void encodeRequests(List<Request> requests) {
        long featureBytes = 0, charCount = 0;
        for (Request request : requests) {
            featureBytes += (long) request.featureNamesAndValues.size() * STRING_BYTES;
            charCount += (long) request.placement.length() + request.campaign.length();
            for (String text : request.featureNamesAndValues) {
                charCount += text.length();
            }
        }
        reserveMemory(featureBytes + 3 * charCount); // a char is at most 3 bytes of UTF-8
        textOffset = (int) featureBytes;
        strings.clear();
        memory.position(REQUESTS_OFFSET);
        for (Request request : requests) {
            memory.putDouble(request.value).putDouble(request.floor).putDouble(request.currentBid);
            memory.putDouble(request.timestamp).putDouble(request.pace);
            memory.putDouble(request.minBid).putDouble(request.maxBid).putDouble(request.maxShade);
            memory.putDouble(request.winRate).putDouble(request.goalTarget);
            memory.putInt(request.goal.ordinal()).putInt(request.auction.ordinal()).putLong(request.seed);
            encodeString(memory, request.placement);
            encodeString(memory, request.campaign);
            memory.putLong(stringsAddress + strings.position()).putLong(request.featureNamesAndValues.size() / 2);
            for (String text : request.featureNamesAndValues) {
                encodeString(strings, text);
            }
        }
    }

    /** Copies {@code text} to native memory, and appends its bidshade_string to {@code target}. */
    private void encodeString(ByteBuffer target, String text) {
        byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
        strings.put(textOffset, bytes);
        target.putLong(stringsAddress + textOffset).putLong(bytes.length);
        textOffset += bytes.length;
    }

    private void reserveMemory(long stringByteCount) {
        if (memory == null) {
            memory = Library.allocateBuffer(REQUESTS_OFFSET + CHUNK_SIZE * REQUEST_BYTES);
            address = Library.getAddress(memory);
            Library.bidshade_init_workspace(address, SEEDS.nextLong());
        }
        if (strings == null || strings.capacity() < stringByteCount) {
            strings = Library.allocateBuffer(Math.toIntExact(2 * stringByteCount + 1024));
            stringsAddress = Library.getAddress(strings);
        }
    }
}
