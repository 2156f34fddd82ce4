/**
 * Prices first-price auctions in process, from a snapshot that {@code bidshade export} wrote. Start with
 * {@link bidshade.Scorer}.
 *
 * <p>The package needs Java 17 and JNA 5. Set {@code -Djna.library.path} to the directory of libbidshade.so.
 */
package bidshade;
