package bidshade;

import java.math.BigDecimal;
import java.math.MathContext;
import java.math.RoundingMode;

/** Gives a numeric feature the same text as Python's bidshade does, since the model hashes that text. */
final class Numbers {
    /** Two decimals of at most this many significant digits never parse to the same normal double. */
    private static final int UNIQUE_DIGIT_COUNT = 15;

    private Numbers() {}

    /** Returns "" for NaN, the exact integer for a whole number, and otherwise the shortest round-trip decimal. */
    static String formatNumber(double number) {
        if (!Double.isFinite(number)) {
            return Double.isNaN(number) ? "" : number > 0 ? "inf" : "-inf";
        }
        if (number == Math.rint(number)) {
            return Math.abs(number) < 0x1p63 ? Long.toString((long) number) : new BigDecimal(number).toPlainString();
        }
        // Double.toString always round-trips, but before Java 19 it is not always the shortest or the closest.
        String text = Double.toString(number);
        if (text.length() <= UNIQUE_DIGIT_COUNT + 1 && text.indexOf('E') < 0) {
            return text;
        }
        return findShortestDecimal(number).stripTrailingZeros().toPlainString();
    }

    private static BigDecimal findShortestDecimal(double number) {
        BigDecimal exact = new BigDecimal(number);
        boolean isPowerOfTwo = Double.doubleToRawLongBits(number) << 12 == 0;
        for (int digitCount = Math.abs(number) < Double.MIN_NORMAL ? 1 : UNIQUE_DIGIT_COUNT; ; digitCount++) {
            BigDecimal nearest = exact.round(new MathContext(digitCount, RoundingMode.HALF_EVEN));
            if (nearest.doubleValue() == number) {
                return nearest;
            }
            if (isPowerOfTwo) { // its rounding interval is twice as wide away from zero
                BigDecimal above = exact.round(new MathContext(digitCount, RoundingMode.UP));
                if (above.doubleValue() == number) {
                    return above;
                }
            }
        }
    }
}
