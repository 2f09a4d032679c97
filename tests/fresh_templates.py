"""Seeded few-shot prompts, in styles that are model-written without sight of the method."""

from blind_templates import COMMANDS, DATES, MISTAKES, NEWS, SUMS
from held_out_templates import CHOICES
from more_templates import NUMBERS, PASSAGES, SENTENCES, WORKED, drawn_from
from unseen_templates import CAPITALS, CODE, GERMAN, PAIRS, REVIEWS, SQL, TALKS
from wild_templates import FRENCH

TRIVIA = [
    ("Which river runs through Cairo?", "Cairo stands on the Nile, near its delta.", "the Nile"),
    ("How many keys has a piano?", "Most have 88 keys: 52 white, 36 black.", "88"),
    ("What is tofu made from?", "Tofu is a curd. It is pressed from soybeans.", "soybeans"),
    ("Where is Mount Etna?", "Etna (about 3,400 m) rises in eastern Sicily.", "Sicily, Italy"),
    ("When did people first land on the Moon?", "Apollo 11 landed in July 1969.", "1969"),
    ("Which gas do leaves take in?", "Leaves absorb carbon dioxide by day.", "carbon dioxide"),
]
STUDIES = [
    ("Does walking lower blood pressure?", "We followed 212 adults.\nIt fell by 6 mmHg.", "yes"),
    ("Do longer shifts reduce errors?", "Nine wards took part.\nErrors rose (p < 0.01).", "no"),
    ("Is tea linked to better sleep?", "Diaries were kept for a month.\nResults varied.", "maybe"),
    ("Can reminders raise attendance?", "Half got a text.\nOf these, 91% came (vs. 78%).", "yes"),
    ("Does the new splint speed healing?", "Both groups healed in six weeks.", "no"),
    ("Is screening useful after 80?", "Only 14 cases were found.\nMore data are needed.", "maybe"),
]
GAPS = [
    ("The vase hit the tile and the _ shattered.", "vase|tile", "1"),
    ("The sofa won't fit in the van, as the _ is too small.", "sofa|van", "2"),
    ("I chose soup over salad because the _ was warm.", "soup|salad", "1"),
    ("We left the tent for the cabin, since the _ was dry.", "tent|cabin", "2"),
    ("The bike passed the bus; the _ was stuck in traffic.", "bike|bus", "2"),
    ("The knife cut the rope because the _ was sharp.", "knife|rope", "1"),
]
SEARCHES = [
    ("descale a kettle", "Boil equal parts water and vinegar, then rinse.", "Yes"),
    ("python sort dict by value", "The ball python lives in West Africa.", "No"),
    ("how long to boil an egg", "Allow 6 minutes for soft, 10 for hard.", "Yes"),
    ("cheap flights lisbon", "Lisbon was rebuilt after 1755. Much was lost.", "No"),
    ("why is the sky blue?", "Air scatters short wavelengths the most.", "Yes"),
    ("fix flat bike tyre", "Flats to let: view our latest listings!", "No"),
]
ORDERS = [
    ("Two large lattes, please.", "", '{"item": "latte", "count": 2}'),
    ("can i get a bagel", "", '{"item": "bagel", "count": 1}'),
    ("Three teas. No, make it four!", "", '{"item": "tea", "count": 4}'),
    ("A dozen rolls to go", "", '{"item": "roll", "count": 12, "takeaway": true}'),
    ("Nothing for me, thanks.", "", '{"item": null, "count": 0}'),
    ("We'll share one apple pie.", "", '{"item": "apple pie", "count": 1}'),
]
TRIPLES = [
    ("Porto lies on the Douro.", "", "(Porto, lies on, Douro)"),
    ("Bees make honey and wax.", "", "(bees, make, honey)\n(bees, make, wax)"),
    ("Titan, a moon, orbits Saturn.", "", "(Titan, is a, moon)\n(Titan, orbits, Saturn)"),
    ("The mill opened in 1894.", "", "(mill, opened in, 1894)"),
    ("Brass is copper plus zinc.", "", "(brass, contains, copper)\n(brass, contains, zinc)"),
    ("Chile borders Peru.", "", "(Chile, borders, Peru)"),
]
RECEIPTS = [
    ("CORNER CAFE\n2 x Tea 5.00\nTOTAL 5.00", "", "5.00"),
    ("Hardware Hut\nNails: 3.20\nGlue: 4.15\n\nAmount due: 7.35", "", "7.35"),
    ("CITY TAXI #88\nFare 18.00\nTip 2.00\nPaid by card 20.00", "", "20.00"),
    ("Parking, 3 hrs\nGBP 6.60 incl. VAT", "", "6.60"),
    ("Book Nook\nAtlas 31.99\nVoucher -5.00\nTo pay 26.99\nThank you!", "", "26.99"),
    ("FUEL STOP\n40 L @ 1.55\nTotal: 62.00", "", "62.00"),
]
INTENTS = [
    *(("wake me at 6:30", "", "set_alarm"), ("Will it rain tomorrow?", "", "get_weather")),
    *(("play some jazz", "", "play_music"), ("Is it cold out", "", "get_weather")),
    *(("call mum", "", "make_call"), ("I need to be up by five.", "", "set_alarm")),
]
NAMING = [
    *(("user_id", "", "userId"), ("max_retry_count", "", "maxRetryCount"), ("url", "", "url")),
    *(("is_open", "", "isOpen"), ("created_at", "", "createdAt"), ("line_2", "", "line2")),
]
PLURALS = [
    *(("mouse", "", "mice"), ("leaf", "", "leaves"), ("sheep", "", "sheep")),
    *(("city", "", "cities"), ("passer-by", "", "passers-by"), ("bus stop", "", "bus stops")),
]
PORTS = [
    ("n = len(xs)", "", "const n = xs.length;"),
    ("if done:\n    stop()", "", "if (done) {\n  stop();\n}"),
    ("xs.append(4)", "", "xs.push(4);"),
    ("for x in xs:\n    print(x)", "", "for (const x of xs) {\n  console.log(x);\n}"),
    ("name = raw.strip()", "", "const name = raw.trim();"),
    ("def inc(a):\n    return a + 1", "", "function inc(a) {\n  return a + 1;\n}"),
]
SELLING = [
    ("Steel flask", "750 ml, leakproof", "Hot at dawn, still hot at dusk. Toss it in any bag."),
    ("Desk lamp", "dimmable, USB-C", "Just the light you need, from the cable you already own."),
    ("Wool socks", "merino, 3 pairs", "Cold feet? Not this winter."),
    ("Trail pack", "22 L, rain cover", "Room for the whole day. Ready for the weather, too!"),
    ("Chef's knife", "20 cm, forged", "One blade for nearly everything."),
    ("Travel pillow", "foam, washable", "Window or aisle: arrive rested."),
]
RUSSIAN = [
    *(("Всё пришло вовремя, спасибо!", "", "позитив"), ("Сломался через день.", "", "негатив")),
    *(("Отличный звук", "", "позитив"), ("Зачем я это купил?", "", "негатив")),
    *(("Обычный чайник.", "", "нейтрально"), ("Дорого. Не советую.", "", "негатив")),
]
ARABIC = [
    *(("ما عاصمة المغرب؟", "", "الرباط"), ("كم يوما في الأسبوع؟", "", "سبعة أيام")),
    *(("ما أكبر كوكب؟", "", "المشتري"), ("أين تقع الأهرامات؟", "", "في مصر")),
    *(("ما لون الثلج؟", "", "أبيض"), ("ما أكبر قارة؟", "", "آسيا")),
]
MANDARIN = [
    *(
        ("今天风很大。", "", "It is windy today."),
        ("请问，地铁站在哪？", "", "Where is the metro?"),
    ),
    *(("我吃饱了", "", "I'm full."), ("别担心，慢慢来。", "", "Don't worry, take your time.")),
    *(("生日快乐！", "", "Happy birthday!"), ("会议改到3点了。", "", "The meeting is now at 3.")),
]
POLITE = [
    *(("ちょっと待って", "", "少々お待ちください。"), ("わかった。", "", "承知しました。")),
    *(("明日行くよ", "", "明日伺います。"), ("これ見た？", "", "こちらはご覧になりましたか。")),
    *(("ごめん！", "", "申し訳ございません。"), ("資料、送るね", "", "資料をお送りします。")),
]
KOREAN = [
    *(("금리 석 달째 동결", "", "경제"), ("대표팀, 연장 끝에 결승 진출", "", "스포츠")),
    *(("내일 전국에 비", "", "날씨"), ("수출 7% 증가", "", "경제")),
    *(("신인 투수 첫 승리", "", "스포츠"), ("주말부터 기온 '뚝'", "", "날씨")),
]
TURKISH = [
    *(("Kargo çok hızlıydı.", "", "olumlu"), ("Kutu ezik geldi, iade ettim.", "", "olumsuz")),
    *(("Tam beklediğim gibi!", "", "olumlu"), ("şarjı hiç gitmiyor", "", "olumsuz")),
    *(("Bu fiyata harika", "", "olumlu"), ("Neden hâlâ gelmedi?", "", "olumsuz")),
]
FLAGGED = [(x, z, str(y == "billing").lower()) for x, z, y in SENTENCES]
SHORT = [TRIVIA, MISTAKES, GERMAN, REVIEWS, SENTENCES]
CHAT = [*SHORT, WORKED, CODE, TALKS, ORDERS]
BARE = ["", "", "", "<s>", "<|endoftext|>"]


def style(example, pools, *above, between="\n\n", before_query=""):
    """In an example, $x and $z are inputs, $a to $d options, $y the label and $n the number."""
    return example, between, pools, list(above or BARE), before_query


STYLES = {
    # Evaluation harnesses.
    "pubmedqa": style("Abstract: $z\nQuestion: $x\nAnswer: $y", [STUDIES]),
    "triviaqa": style("Question: $x\nAnswer: $y", [TRIVIA]),
    "winogrande": style(
        "$x\nWhat does the _ stand for?\n1. $a\n2. $b\nAnswer: $y",
        [GAPS],
        "",
        "Reply with the number of the right option.\n\n",
    ),
    "medqa": style(
        "**Question:** $x\n(A) $a (B) $b (C) $c (D) $d\n**Answer:** ($y)",
        [CHOICES],
        "",
        "These are exam questions. Exactly one option is correct.\n\n",
    ),
    "race": style("Article:\n$x\n\nQuestion: $z\n\nAnswer: $y", [PASSAGES], between="\n\n\n"),
    "mnli": style("Premise: $x\nHypothesis: $z\nTrue, False or Neither? $y", [PAIRS]),
    "legalbench": style(
        "Message: $x\nIs this about a payment?\nLabel: $y",
        [FLAGGED],
        "Decide whether each message concerns a payment. Answer true or false.\n\n",
    ),
    "mgsm": style("Question: $x\nStep-by-Step Answer: $y", [WORKED]),
    "raft": style(
        "Title: $x\nAbstract Note: $z\nLabel: $y",
        [NEWS],
        "File each story.\nPossible labels:\n1. World\n2. Sports\n3. Business\n4. Sci/Tech\n\n",
    ),
    "bird": style(
        "-- Schema: $z\n-- Using valid SQLite, answer the question below.\n-- $x\n$y", [SQL]
    ),
    # Papers' appendices.
    "reranker": style("Passage: $z\nQuery: $x\nDoes the passage answer the query? $y", [SEARCHES]),
    "inpars": style(
        "Example $n:\nDocument: $x\nRelevant Query: $y", [[(z, "", x) for x, z, _ in TRIVIA]]
    ),
    "bracketed languages": style(
        "[English]: $x\n[German]: $y",
        [GERMAN],
        "",
        "Translate from [English] to [German].\n",
        between="\n",
    ),
    "least to most": style(
        "Problem: $x\nStep one: $a\nStep two: $b\nFinal result: $y",
        [SUMS],
        "",
        "Give the result that the working leads to.\n\n",
    ),
    "fact check": style(
        "[Evidence] $x\n[Claim] $z\n[Verdict] $y",
        [PAIRS],
        "Check each claim against its evidence (True, False or Neither).\n\n",
    ),
    "style transfer": style(
        'Here is a sentence with errors: "$x" Here it is without them: "$y"',
        [MISTAKES],
        between="\n",
    ),
    "demonstrations": style(
        "[Demonstration $n]\nDialogue:\n$x\nSummary:\n$y",
        [TALKS],
        "",
        "Summarize each dialogue in a line.\n\n",
    ),
    "function vectors": style("in: $x, out: $y", [PLURALS, CAPITALS, NAMING], between="; "),
    # API cookbooks.
    "triple quotes": style(
        'Text: """\n$x\n"""\nTotal: $y',
        [RECEIPTS],
        "Extract the amount paid from each receipt.\n\n",
    ),
    "product copy": style(
        "Product: $x\nFeatures: $z\nAd copy: $y",
        [SELLING],
        "",
        "This program writes a short ad for a product.\n\n",
        between="\n--\n",
    ),
    "example tags": style(
        "<example>\nCustomer: $x\nCategory: $y\n</example>",
        [SENTENCES],
        "You triage tickets for an online shop. Reply with the category only.\n\n",
        between="\n",
    ),
    "studio": style(
        "input: $x\noutput: $y", [INTENTS, ORDERS, DATES], "", "Convert the input.\n", between="\n"
    ),
    "router": style(
        'User says: "$x"\nIntent: $y',
        [INTENTS],
        "# Role\nYou route voice commands.\n\n# Intents\n- set_alarm: alarms and timers\n"
        "- get_weather: forecasts\n- play_music: songs\n- make_call: phone calls\n\n# Examples\n",
    ),
    "grounded": style(
        "CONTEXT:\n$z\n\nQUESTION:\n$x\n\nANSWER:\n$y",
        [TRIVIA],
        'Use only the context. If it does not say, reply "I don\'t know".\n\n',
        between="\n\n=========\n\n",
    ),
    "real input": style(
        "Review: $x\nSentiment: $y",
        [REVIEWS],
        "Label the sentiment of a review.\n\nEXAMPLES\n\n",
        before_query="END OF EXAMPLES. The review to label follows.\n\n",
    ),
    # Chat templates.
    "chatml": style(
        "<|im_start|>user\n$x<|im_end|>\n<|im_start|>assistant\n$y<|im_end|>",
        CHAT,
        "",
        "<|im_start|>system\nAnswer as you did before.<|im_end|>\n",
        between="\n",
    ),
    "llama 4": style(
        "<|header_start|>user<|header_end|>\n\n$x<|eot|>"
        "<|header_start|>assistant<|header_end|>\n\n$y<|eot|>",
        CHAT,
        "<|begin_of_text|>",
        between="",
    ),
    "kimi": style(
        "<|im_user|>user<|im_middle|>$x<|im_end|><|im_assistant|>assistant<|im_middle|>$y<|im_end|>",
        CHAT,
        "",
        "<|im_system|>system<|im_middle|>Keep replies short.<|im_end|>",
        between="",
    ),
    "vicuna": style(
        "USER: $x ASSISTANT: $y</s>",
        SHORT,
        "",
        "A user talks with a helpful assistant. ",
        between="",
    ),
    "open assistant": style(
        "<|prompter|>$x<|endoftext|><|assistant|>$y<|endoftext|>", CHAT, "", between=""
    ),
    "solar": style(
        "### User:\n$x\n\n### Assistant:\n$y", CHAT, "", "### System:\nBe accurate and brief.\n\n"
    ),
    "instruction with input": style(
        "@@ Instruction\nPort this to JavaScript:\n$x\n\n@@ Response\n$y",
        [PORTS],
        "",
        "You are a careful coding assistant.\n\n",
    ),
    # Code completion.
    "transcoder": style(
        "Python:\n```python\n$x\n```\nJavaScript:\n```js\n$y\n```",
        [PORTS],
        "",
        "Translate each snippet.\n\n",
    ),
    "rust tests": style(
        '    assert_eq!(to_camel("$x"), "$y");',
        [NAMING],
        "#[test]\nfn converts_names() {\n",
        between="\n",
    ),
    "java map": style(
        'capitals.put("$x", "$y");',
        [CAPITALS],
        "",
        "Map<String, String> capitals = new HashMap<>();\n",
        between="\n",
    ),
    "rspec": style(
        "  it { expect(pluralize('$x')).to eq('$y') }",
        [PLURALS],
        "describe Inflector do\n",
        between="\n",
    ),
    "result comments": style(
        "toIsoDate('$x'); // => '$y'",
        [DATES],
        "",
        "import { toIsoDate } from './dates';\n\n",
        between="\n",
    ),
    "cheat sheet": style("# $x\n$y", [COMMANDS], "", "#!/bin/bash\n\n"),
    "gherkin": style(
        '  Scenario: Command $n\n    When the user says "$x"\n    Then the intent is "$y"',
        [INTENTS],
        "Feature: Voice commands\n\n",
    ),
    # Data extraction and data files.
    "order to json": style(
        "Order: $x\nJSON: $y",
        [ORDERS],
        "",
        'Turn each order into JSON with the keys "item" and "count".\n\n',
    ),
    "triples": style(
        "Sentence: $x\nTriples:\n$y", [TRIPLES], "", "List (subject, relation, object) triples.\n\n"
    ),
    "scanned": style("--- receipt_$n.txt ---\n$x\n\nExtracted total = $y", [RECEIPTS]),
    "toml": style(
        '[[examples]]\nutterance = "$x"\nintent = "$y"', [INTENTS], "", "version = 2\n\n"
    ),
    "alpaca records": style(
        '  {\n    "instruction": "Fix the grammar.",\n    "input": "$x",\n    "output": "$y"\n  }',
        [MISTAKES],
        "[\n",
        between=",\n",
    ),
    "xliff": style(
        '<trans-unit id="$n">\n  <source>$x</source>\n  <target>$y</target>\n</trans-unit>',
        [GERMAN, FRENCH],
        "",
        "<body>\n",
        between="\n",
    ),
    "pasted sheet": style(
        "$n\t$x\t$z\t$y",
        [SENTENCES],
        "ID\tMessage\tChannel\tTopic\n",
        "Fill in the last cell.\n\nID\tMessage\tChannel\tTopic\n",
        between="\n",
    ),
    # Other languages and scripts.
    "russian": style(
        "Отзыв: $x\nТональность: $y", [RUSSIAN], "", "Определите тональность отзыва.\n\n"
    ),
    "arabic": style("السؤال: $x\nالجواب: $y", [ARABIC], "", "أجب عن الأسئلة التالية.\n\n"),
    "chinese brackets": style(
        "示例$n：\n【原文】$x\n【译文】$y", [MANDARIN], "", "请参照示例，把中文译成英文。\n\n"
    ),
    "japanese keigo": style(
        "・$x　→　$y", [POLITE], "", "次の文を敬語に直してください。\n\n", between="\n"
    ),
    "korean topics": style(
        "제목: $x\n분야: $y", [KOREAN], "", "뉴스 제목의 분야를 고르세요.\n\n", between="\n###\n"
    ),
    "turkish": style(
        "Yorum: $x (Duygu: $y)", [TURKISH], "", "Yorumları sınıflandır.\n", between="\n"
    ),
    "french spacing": style(
        "Anglais : « $x »\nFrançais : « $y »", [FRENCH], "", "Traduis les phrases suivantes.\n\n"
    ),
    # Typed by hand.
    "lower case": style(
        "q - $x\na - $y", [TRIVIA, NUMBERS, COMMANDS], "", "answer like this pls\n\n"
    ),
    "when I say": style(
        'When I type "$x", you reply "$y"',
        [PLURALS, CAPITALS, INTENTS],
        "",
        "Let's play a game.\n",
        between="\n",
    ),
    "wrong and right": style(
        "$n) Wrong: $x\n   Right: $y", [MISTAKES], "", "Can you finish my worksheet?\n\n"
    ),
    "long arrow": style(
        "$x --> $y",
        [DATES, NAMING, PLURALS],
        "I have a column to convert. I did the first few by hand:\n\n",
        "",
        between="\n",
    ),
    "run on": style("$x becomes $y", [NAMING, PLURALS], "keep going: ", "", between=", "),
    "flash cards": style(
        "Card $n\nFront - $x\nBack - $y",
        [TRIVIA, GERMAN, CAPITALS],
        "",
        "Making cards for my test on Friday, same format please!\n\n",
    ),
    "and this one": style(
        '"$x"\nthis one is $y',
        [REVIEWS],
        "im sorting film comments, here's how i did some\n\n",
        before_query="ok what about\n",
    ),
}


def drawn(seed):
    return drawn_from(STYLES, seed, unspaced=0.7)
