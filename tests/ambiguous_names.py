"""Names that are easily confused with each other, or with detsweep's keywords and separators."""

NAMES = (
    *("α=0.5", "β=0.5", "=0.5", "基线", "改进", "x", "база", "Опыт", "نموذج", "हिन्दी", "🚀", "🐢"),
    *("a+b", "a-b", "a b", "a  b", "a/b", "a, b", "a: b", "a\nb", "A-B", "a-b-again", "a", "a."),
    *("caf\u00e9", "cafe\u0301", "Łęg «þ»", "..", "-a", "'=1", "=1", "a%b", "a{b", "a~b", "✓"),
    *("first", "previous", "auto", "baseline", "reference", "overall-a", "effect-a=b", "note"),
    *(
        "row",
        "AP",
        "AP_small",
        "sd",
        "a-sd",
        "delta",
        "class-a",
        "a (tuned)",
        "a-tuned",
        "$x$",
        "_x",
    ),
    *("a=1, b=2", "a=1-b=2", "a-rehearsal", "a-intervals", "a.numbers", "truth.json"),
)
