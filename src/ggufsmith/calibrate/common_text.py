"""A little text of the usual kinds, which every calibration reads beside the user's.

A text of one narrow kind, such as Russian for an English model, leaves unused what all other text
needs. Written by a language model for this purpose; its facts are made up.
"""

COMMON_TEXT = """\
The island lies about twelve miles off the northern coast, and was first settled by fishermen in \
the ninth century. Its population grew quickly after a harbour was built in 1847, but fell again \
during the war, when most of the young men left. Today the economy depends on farming and tourism. \
The old church, which was destroyed by fire and later rebuilt, holds a small museum of local \
history. According to the most recent census, 3,412 people live there.

def count_words(path, limit=10):
    # Return the most common words in a file, with their counts.
    counts = {}
    with open(path, encoding="utf-8") as f:
        for line in f:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    if not counts:
        raise ValueError(f"{path} is empty")
    return sorted(counts.items(), key=lambda item: -item[1])[:limit]

She had not meant to stay so long. By the time the rain stopped it was nearly dark, and the last \
bus had gone. "You could sleep here," her brother said, without looking up from the fire. "Nobody \
has used your room since you left." She wanted to tell him that she was sorry, but he was already \
talking about the roof, and about what it would cost to mend it before winter.

User: Why does bread go stale faster in the fridge? And what should I do instead?
Assistant: Good question! Cold makes the starch in bread form crystals, which pushes water out and \
leaves the crumb hard. Here is what works better:

1. **Keep it at room temperature** if you will eat it within three days.
2. **Freeze the rest** in slices, and toast them when you need them.

Let me know if you would like a simple recipe.

The government said on Monday that it would raise spending on schools and hospitals by 4.5 percent \
next year, despite warnings from the central bank. Opposition leaders called the plan "too little, \
too late", and business groups urged ministers to cut taxes instead. Analysts expect prices to \
keep rising until the spring. The measures must still be approved by parliament, and will not \
apply to contracts that were signed before the end of June.

static int find(const struct node *list, const char *name) {
    for (int i = 0; list != NULL; list = list->next, i++) {
        if (strcmp(list->name, name) == 0) return i;
    }
    return -1;
}

const total = items.filter((item) => item.price > 0).reduce((a, b) => a + b.price, 0);

Cells take up glucose through proteins in their membrane, and break it down to release energy. To \
measure this rate, we grew samples at 25 and 37 degrees and recorded the concentration every hour. \
The results (Table 2) suggest that it roughly doubles with temperature. If $y = a e^{kt}$, then \
taking logarithms of both sides gives a straight line whose slope is $k$, so two points are enough \
to estimate it.

Am Morgen fuhren wir mit dem Zug in die Stadt, weil das Wetter schlecht war. Nous avons passé la \
journée au musée, puis dîné près de la gare. Al día siguiente volvimos a casa muy temprano. \
这是我们第一次一起旅行，大家都很高兴。

I bought this a month ago and honestly I'm still not sure about it. The sound is great and the \
battery lasts all week, but the app keeps crashing, and support never answered my emails. If you \
just want something cheap for the gym, go for it. Otherwise I'd wait until they fix the software.

The team won eleven of its first fifteen games, and reached the final for the second time in its \
history. After the season, the coach was named manager of the year. A film about the campaign was \
released in 2009; critics praised its music and its young cast, although several felt that the \
story was too familiar. It earned more than twice its budget.
"""
