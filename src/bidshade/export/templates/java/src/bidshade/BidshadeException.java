package bidshade;

/** An invalid request, or a prediction that the snapshot's policy does not support. */
public final class BidshadeException extends RuntimeException {
    private static final long serialVersionUID = 1;

    private final Status status;

    BidshadeException(Status status) {
        super(status.getMessage());
        this.status = status;
    }

    /** Returns the library's error code. */
    public Status getStatus() {
        return status;
    }
}
