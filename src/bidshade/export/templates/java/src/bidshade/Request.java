package bidshade;

import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * One auction. Prices are CPM. A field that is never set is absent, which differs from 0. Setting a field to NaN or
 * out of its range makes the request invalid, which the {@link Scorer} reports.
 *
 * <p>Each setter returns this request. Threads may share a request that none of them modifies.
 */
public final class Request {
    /** The maximum number of features. */
    public static final int MAX_FEATURES = 32;

    // The defaults are those of bidshade_init_request.
    final double value;
    double floor;
    double currentBid = Double.NaN;
    double timestamp = Double.NaN;
    double pace = 1;
    double minBid = Double.NaN;
    double maxBid = Double.NaN;
    double maxShade = Double.NaN;
    double winRate = Double.NaN;
    double goalTarget;
    Goal goal = Goal.DEFAULT;
    Auction auction = Auction.FIRST_PRICE;
    long seed;
    String placement = "";
    String campaign = "";
    final List<String> featureNamesAndValues = new ArrayList<>();

    /** Creates a request for an impression that is worth at most {@code value}. */
    public Request(double value) {
        this.value = value;
    }

    /** Sets the seller's minimum price. */
    public Request floor(double floor) {
        this.floor = floor;
        return this;
    }

    /** Sets the placement's identifier. Null means absent. */
    public Request placement(String placement) {
        this.placement = Objects.requireNonNullElse(placement, "");
        return this;
    }

    /** Selects a goal and limits in the snapshot, ignoring case and surrounding whitespace. Null means absent. */
    public Request campaign(String campaign) {
        this.campaign = Objects.requireNonNullElse(campaign, "");
        return this;
    }

    /** Adds a feature. Names must be distinct. A null or empty value means missing. */
    public Request feature(String name, String value) {
        featureNamesAndValues.add(Objects.requireNonNull(name, "name"));
        featureNamesAndValues.add(Objects.requireNonNullElse(value, ""));
        return this;
    }

    /** Adds a numeric feature. NaN means missing, and 7.0 is the same as "7". */
    public Request feature(String name, double value) {
        return feature(name, Numbers.formatNumber(value));
    }

    /** Adds an integer feature. */
    public Request feature(String name, long value) {
        return feature(name, Long.toString(value));
    }

    /** Sets the time of the auction, which supplies the hour and the weekday. */
    public Request timestamp(Instant time) {
        return timestamp(time.getEpochSecond() + time.getNano() / 1e9);
    }

    /** Sets the time of the auction in seconds since 1970. */
    public Request timestamp(double seconds) {
        this.timestamp = encodeOptional(seconds);
        return this;
    }

    /** Sets the bid without bidshade, which is 0 if there would be none. */
    public Request currentBid(double currentBid) {
        this.currentBid = encodeOptional(currentBid);
        return this;
    }

    /** Sets a multiplier on the value, from 0 to 64. The default is 1. */
    public Request pace(double pace) {
        this.pace = pace;
        return this;
    }

    /** Sets the lowest price, overriding the campaign's limit. */
    public Request minBid(double minBid) {
        this.minBid = encodeOptional(minBid);
        return this;
    }

    /** Sets the highest price, overriding the campaign's limit. */
    public Request maxBid(double maxBid) {
        this.maxBid = encodeOptional(maxBid);
        return this;
    }

    /** Sets the largest fraction to take off the current bid, or else the value, overriding the campaign's limit. */
    public Request maxShade(double maxShade) {
        this.maxShade = encodeOptional(maxShade);
        return this;
    }

    /** Sets a target win probability, above 0 and at most 1. */
    public Request winRate(double winRate) {
        this.winRate = encodeOptional(winRate);
        return this;
    }

    /** Sets a goal that has no target, overriding the campaign's. */
    public Request goal(Goal goal) {
        return goal(goal, 0);
    }

    /** Sets a goal and its target, overriding the campaign's. */
    public Request goal(Goal goal, double target) {
        this.goal = Objects.requireNonNull(goal, "goal");
        this.goalTarget = target;
        return this;
    }

    /** Sets the auction type. The default is first-price. */
    public Request auction(Auction auction) {
        this.auction = Objects.requireNonNull(auction, "auction");
        return this;
    }

    /** Makes the bid's exploration reproducible, unless {@code seed} is 0. */
    public Request seed(long seed) {
        this.seed = seed;
        return this;
    }

    /** The library reads NaN as absent, but rejects -1 with the field's own status. */
    private static double encodeOptional(double number) {
        return Double.isNaN(number) ? -1 : number;
    }
}
