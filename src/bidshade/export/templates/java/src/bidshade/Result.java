package bidshade;

/**
 * The outcome of one request.
 *
 * @param price the CPM to bid; 0 for no bid, and for an invalid request
 * @param bindingLimit what determined the price, if not the policy alone
 * @param modelVersion the version of the snapshot that computed the price
 * @param status {@link Status#OK}, except for an invalid request in a batch
 */
public record Result(double price, Limit bindingLimit, long modelVersion, Status status) {
    /** Returns whether there is a price to send. */
    public boolean hasBid() {
        return price > 0;
    }
}
