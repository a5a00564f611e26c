"""Texts to check a text model on, when its user gives too few."""

_SENTENCES = """\
The ferry leaves at a quarter past seven, weather permitting.
I loved every minute of it.
This is the worst kettle I have ever owned.
Where can I change my delivery address?
The committee postponed its vote until the spring.
Add the flour slowly, and stir until no lumps remain.
My card was charged twice for the same order.
A thin layer of ice covered the pond by morning.
The battery lasts two full days, which is wonderful.
Shares fell 4.2% after the company lowered its forecast.
She scored in the last minute and the stadium erupted.
How do vaccines train the immune system?
Never again. Cold food, rude staff, and a bill full of mistakes.
The tenant shall return the keys on or before the last day of the lease.
TypeError: cannot read properties of undefined (reading 'length')
Thanks so much, that fixed it!
Glaciers carve valleys with steep sides and flat floors.
The plot is predictable and the jokes fall flat.
Please find the signed contract attached.
cheap flights lisbon to oslo in march
The patient reports a dry cough and a mild fever since Tuesday.
A warm, funny and deeply moving first novel.
The bridge will be closed to lorries for six weeks.
What is the difference between a virus and a bacterium?
I waited forty minutes and nobody answered the phone.
Bees tell each other where the flowers are by dancing.
SELECT name, total FROM orders WHERE total > 100 ORDER BY total;
Our grandmother kept her buttons in a biscuit tin.
The room was spotless and the view was breathtaking.
Interest rates were left unchanged for the third month in a row.
Turn left after the pharmacy, then take the second street on the right.
The zip broke on the first day. Total waste of money.
Every prime above three is next to a multiple of six.
Can I bring a small dog on the night train?
The orchestra played with rare warmth and precision.
Heavy rain is expected in the north, with gusts of up to 90 km/h.
lol that was sooo good 😂😂
The treaty ended eleven years of war between the two kingdoms.
Your password must have at least twelve characters.
I am furious about the way my complaint was handled.
Tomatoes need sun, deep watering and something to climb.
The telescope found water vapour around a distant planet.
Best purchase I have made all year.
Der Zug nach Hamburg fällt heute leider aus.
He folded the letter and put it back in the drawer.
Restart the router, wait a minute, and try again.
The sequel is a dull, noisy mess.
Unemployment among young people has dropped to a ten-year low.
Is the museum open on public holidays?
The new library is bright, quiet and a joy to work in.
Take one tablet twice a day with food.
La comida estaba deliciosa y el servicio fue excelente.
A stack gives back its items in the opposite order.
The parcel arrived crushed, and half of the cups were broken.
Two hikers were rescued after a night on the mountain.
Congratulations on the new job, you deserve it!
The court ruled that the search had been unlawful.
how to remove red wine from a wool carpet
Nous avons passé une très mauvaise soirée.
The engine makes a rattling noise when it is cold.
An octopus has three hearts and blue blood.
Friendly people, fair prices and excellent coffee.
The meeting has moved to Thursday at 14:30, room B12.
I cannot log in since the last update.
今天的天气很好，我们去公园散步吧。
Wheat prices rose after a dry summer spoiled the harvest.
A tedious film that wastes a talented cast.
Fold the paper in half, and then in half again.
Who wrote the first program for a computer?
The children built a dam of sand and watched the tide take it.
These boots are comfortable, sturdy and worth every penny.
Поезд прибывает на третий путь через пять минут.
The mayor promised two thousand new homes within five years.
WHY IS MY ACCOUNT STILL LOCKED???
Light takes about eight minutes to reach us from the sun.
The instructions were confusing and two screws were missing.
I would like to cancel my subscription at the end of the month.
def mean(values): return sum(values) / len(values)
What a beautiful surprise, thank you all.
The defender was sent off for a second foul.
駅の近くに新しい本屋ができました。
Invoice 20417 for €1,380.50 is thirty days overdue.
Old maps often show islands that never existed.
The app crashes constantly and support does not care.
Does this jacket come in a larger size?
Her second album is bolder and better than the first.
The samples were kept at four degrees until they were analysed.
Mind the gap.
A fox crossed the empty road and vanished into the hedge.
I feel lonely and tired most days.
Voters in the coastal districts turned out in record numbers.
Obrigado pela ajuda, funcionou perfeitamente.
Back up your files before you install the new version.
The soup was bland, and the bread was stale.
Which is heavier, a litre of oil or a litre of water?
Our guide was brilliant, patient and full of stories.
Solar panels now supply a fifth of the island's power.
You have won a prize! Reply YES to claim it now.
The painter spent her last years in a village by the sea.
Sleep helps the brain to store what it learned during the day.
Horrible smell, dirty sheets, and noise all night.
ok
The warranty does not cover damage from water or heat.
Could you send me last quarter's figures by noon?
Simply perfect.
The river bursts its banks about once in twenty years.
I regret buying this printer.
Good teachers ask more questions than they answer.
3 eggs, 250 g sugar, 1/2 tsp salt
The ending made me smile all the way home.
""".splitlines()  # noqa: RUF001


def texts() -> list[str]:
    """Each sentence alone, and as many runs of several. A few of these are as long as a page."""
    count = len(_SENTENCES)
    lengths = (16 if start % 40 == 0 else 2 + start % 3 for start in range(count))
    runs = (
        " ".join(_SENTENCES[(start + 7 * n) % count] for n in range(k)) for start, k in enumerate(lengths)
    )
    return [*_SENTENCES, *runs]


def partners() -> list[str]:
    """A second text for each of `texts`. Half share a sentence with it, so a reranker's scores vary."""
    every = texts()
    return [every[(n + len(_SENTENCES) + n % 2) % len(every)] for n in range(len(every))]
