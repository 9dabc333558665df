/** Recovers from null pointers and a stack overflow inside a guard, and finishes on input. */
public class Recovers {
  static native int enter();

  static native int finish();

  static int[] nowhere;

  static int recurse() {
    return recurse() + 1;
  }

  public static void main(String[] arguments) throws Exception {
    System.load(arguments[0]);
    System.out.println("lifeline " + enter());
    int count = 0;
    while (count < 1999) {
      try {
        count += nowhere.length;
      } catch (NullPointerException expected) {
        count++;
      }
    }
    try {
      recurse();
    } catch (StackOverflowError expected) {
      count++;
    }
    System.out.println("recovered " + count);
    System.in.read();
    System.exit(finish());
  }
}
