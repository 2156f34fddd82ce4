// The Java half of embedded.py, which builds it. The argument is an exported directory that has requests.tsv.

import bidshade.Request;
import bidshade.Scorer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;

public final class Benchmark {
    private static final int ROUND_COUNT = 9;

    /** Each element of a row is a String or a Double. Building the Request is timed, since it formats the numbers. */
    private final List<Object[]> rows = new ArrayList<>();
    private final String[] names;
    private final Scorer scorer;

    private Benchmark(Path directory) throws Exception {
        List<String> lines = Files.readAllLines(directory.resolve("requests.tsv"));
        String[] headings = lines.get(0).split("\t");
        names = lines.get(0).replace("#", "").split("\t");
        for (String line : lines.subList(1, lines.size())) {
            String[] cells = line.split("\t");
            Object[] row = new Object[cells.length];
            Arrays.setAll(row, index -> index < 3 || headings[index].startsWith("#") ? Double.valueOf(cells[index]) : cells[index]);
            rows.add(row);
        }
        scorer = Scorer.open(directory);
    }

    private void bid(int index) {
        Object[] row = rows.get(index % rows.size());
        Request request = new Request((Double) row[0]).floor((Double) row[1]).timestamp((Double) row[2]);
        for (int column = 4; column < row.length; column++) {
            if (row[column] instanceof Double number) {
                request.feature(names[column], number);
            } else {
                request.feature(names[column], (String) row[column]);
            }
        }
        scorer.bid(request.placement((String) row[3]));
    }

    /** Returns the wall-clock nanoseconds for one bid, in the median round. */
    private double measureMean(int threadCount) throws InterruptedException {
        double[] means = new double[ROUND_COUNT];
        int bidCount = 3 * rows.size();
        for (int round = 0; round < ROUND_COUNT; round++) {
            List<Thread> threads = new ArrayList<>();
            while (threads.size() < threadCount) {
                int offset = threads.size() * rows.size() / threadCount;
                threads.add(new Thread(() -> {
                    for (int index = 0; index < bidCount; index++) {
                        bid(offset + index);
                    }
                }));
            }
            long start = System.nanoTime();
            threads.forEach(Thread::start);
            for (Thread thread : threads) {
                thread.join();
            }
            means[round] = (double) (System.nanoTime() - start) / bidCount / threadCount;
        }
        Arrays.sort(means);
        return means[ROUND_COUNT / 2];
    }

    private String measurePercentiles() {
        long[] durations = new long[ROUND_COUNT * rows.size()];
        for (int index = 0; index < durations.length; index++) {
            long start = System.nanoTime();
            bid(index);
            durations[index] = System.nanoTime() - start;
        }
        Arrays.sort(durations);
        int count = durations.length;
        return List.of(durations[count / 2], durations[count / 100 * 99], durations[count / 1000 * 999]).toString();
    }

    public static void main(String[] arguments) throws Exception {
        Benchmark benchmark = new Benchmark(Path.of(arguments[0]));
        benchmark.measureMean(1); // JIT warm-up
        String percentiles = benchmark.measurePercentiles();
        System.out.printf(Locale.ROOT, """
                {"Java, 10 features": {"Mean": %1$f, "Percentiles": %3$s},
                 "Threads, Java, 1": {"Mean": %1$f}, "Threads, Java, 2": {"Mean": %2$f}}
                """, benchmark.measureMean(1), benchmark.measureMean(2), percentiles);
    }
}
