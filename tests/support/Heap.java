/** Keeps as many MiB alive as its argument says, among as much garbage, and checks them. */
public class Heap {
    public static void main(String[] arguments) {
        byte[][] kept = new byte[16 * Integer.parseInt(arguments[0])][];
        for (int round = 0; round < 2; round++) {
            for (int i = 0; i < kept.length; i++) {
                kept[i] = new byte[64 * 1024];
                kept[i][i % 4096] = (byte) i;
            }
        }
        for (int i = 0; i < kept.length; i++) {
            if (kept[i][i % 4096] != (byte) i) {
                System.exit(99);
            }
        }
    }
}
