"""Seeded few-shot prompts, in styles that are model-written without sight of the method."""

from blind_templates import COMMANDS, DATES, MISTAKES, NEWS, SUMS
from held_out_templates import CHOICES
from more_templates import NUMBERS, PASSAGES, SENTENCES, WORKED, drawn_from
from unseen_templates import CAPITALS, CODE, GERMAN, PAIRS, REVIEWS, SQL, TALKS
from wild_templates import FRENCH

TRIVIA = [
    ("What is saffron picked from?", "Saffron is the stigma of a crocus.", "a crocus"),
    ("How many strings has a cello?", "It has four: C, G, D and A.", "4"),
    ("Where is Lake Bled?", "Bled (475 m up) lies in Slovenia.", "Slovenia"),
    ("When did euro coins appear?", "The euro dates from 1999. Coins came in 2002.", "2002"),
    ("What is bronze made of?", "Smiths add tin to copper to get bronze.", "copper and tin"),
    ("Which ocean is deepest?", "No ocean is as deep as the Pacific.", "the Pacific"),
]
STUDIES = [
    ("did the mulch save water", "Ten beds were mulched. They used 30% less water.", "yes"),
    ("do owls hunt at noon there", "Cameras ran all day. Owls hunted only at night.", "no"),
    ("was the bridge safe", "Load tests (up to 40 t) found no fault.", "yes"),
    ("did naps help recall", "Both groups, rested or not, scored alike.", "no"),
    ("is the lake warming", "Its mean rose by 1.2 degrees in 20 years.", "yes"),
    ("did fares go up", "The survey found one change: more buses.", "no"),
]
GAPS = [
    ("Loosen a tight jar lid.", "Warm it under the tap.|Wipe it with oil.", "1"),
    ("How do I ripen a pear?", "Freeze it.|Bag it with a banana.", "2"),
    ("To quiet a hinge,", "oil the pin.|paint the door.", "1"),
    ("dry wet boots", "seal them in a box|stuff them with paper", "2"),
    ("Keep bread for a month.", "Slice it, then freeze it.|Leave it out.", "1"),
    ("Find a hole in a hose.", "Weigh it.|Run water through it.", "2"),
]
SEARCHES = [
    ("How do I reset my PIN?", "Forgot my PIN, what now?", "duplicate"),
    ("Is rice gluten free?", "How long does rice keep?", "different"),
    ("best way to learn chess", "How can I get good at chess?", "duplicate"),
    ("Why do cats purr?", "What makes a cat purr?", "duplicate"),
    ("What is 5G?", "Is 5 GB enough for a month?", "different"),
    ("Can I fly with a bike?", "Where can I rent a bike?", "different"),
]
ORDERS = [
    ("Table for 4 at 7:30, please.", "", '{"guests": 4, "time": "19:30"}'),
    ("just me, around noon", "", '{"guests": 1, "time": "12:00"}'),
    ("We are six. Is eight OK?", "", '{"guests": 6, "time": "20:00"}'),
    ("Two of us, any time", "", '{"guests": 2, "time": null}'),
    ("Lunch at 1 (3 adults)", "", '{"guests": 3, "time": "13:00"}'),
    ("Can you seat ten outside?", "", '{"guests": 10, "area": "terrace"}'),
]
TRIPLES = [
    ("Ada flew to Quito on Monday.", "", "- Ada: person\n- Quito: place\n- Monday: date"),
    ("Snow closed the road to Oslo.", "", "- Oslo: place"),
    ("In May, Omar turned 30.", "", "- May: date\n- Omar: person"),
    ("Has Lin left Perth?", "", "- Lin: person\n- Perth: place"),
    ("The lease ends in 2031.", "", "- 2031: date"),
    ("Ask Rosa, or else Ben.", "", "- Rosa: person\n- Ben: person"),
]
RECEIPTS = [
    ("Hello,\n\nI paid 42.50 for the lamp.\n\nThanks,\nUma", "", "42.50"),
    ("INVOICE 118\nLabour: 60.00\nParts: 15.00\nDue: 75.00", "", "75.00"),
    ("Your plan renews today at 9.99.", "", "9.99"),
    ("Bakery\n3 buns 4.20\n\nCome again!", "", "4.20"),
    ("Dear guest,\n\nTwo nights come to 180.00.\nBreakfast is free.", "", "180.00"),
    ("Day ticket (zones 1-2)\nEUR 8.80", "", "8.80"),
]
INTENTS = [
    *(("I lost my card!", "", "block_card"), ("how much have i got", "", "check_balance")),
    *(("Send 20 to Pia.", "", "transfer"), ("Am I overdrawn?", "", "check_balance")),
    *(("pay the rent, please", "", "transfer"), ("My wallet is gone. Help", "", "block_card")),
]
NAMING = [
    *(("About Us", "", "about-us"), ("Top 10 Soups", "", "top-10-soups"), ("FAQ", "", "faq")),
    *(("Why Knit?", "", "why-knit"), ("Hi, all", "", "hi-all"), ("Day 2: Rome", "", "day-2-rome")),
]
PLURALS = [
    *(("goose", "", "geese"), ("knife", "", "knives"), ("deer", "", "deer")),
    *(("cactus", "", "cacti"), ("son-in-law", "", "sons-in-law"), ("tea box", "", "tea boxes")),
]
PORTS = [
    ("print 'hi'", "", "print('hi')"),
    ("for i in xrange(3):\n    go(i)", "", "for i in range(3):\n    go(i)"),
    ("ok = d.has_key(k)", "", "ok = k in d"),
    ("import Queue\n\nq = Queue.Queue()", "", "import queue\n\nq = queue.Queue()"),
    ("s = raw_input()", "", "s = input()"),
    ("if a <> b:\n    swap()", "", "if a != b:\n    swap()"),
]
SELLING = [
    ("Lovely room, noisy street.", "3/5", "Thank you! Next time, ask for the garden side."),
    ("No hot water", "1/5", "We are sorry.\n\nThe boiler has now been replaced."),
    ("Best breakfast in town!", "5/5", "Our cook will be thrilled."),
    ("Check-in took 40 min.", "2/5", "That is too long.\nWe have added a second desk."),
    ("Why no lift?", "3/5", "The house is listed, sadly. We do carry bags."),
    ("Quiet and clean.", "4/5", "Glad to hear it.\n\nSee you again soon!"),
]
RUSSIAN = [
    *(("Где живут коалы?", "", "В Австралии."), ("Сколько ног у паука?", "", "Восемь.")),
    *(("Что такое лёд?", "", "Замёрзшая вода."), ("Кит — это рыба?", "", "Нет, это зверь.")),
    *(("Назови столицу Перу.", "", "Лима."), ("Когда тает снег?", "", "Весной.")),
]
ARABIC = [
    *(("الطعام لذيذ", "", "إيجابي"), ("تأخر الطلب، ولم يعتذروا.", "", "سلبي")),
    *(("خدمة ممتازة!", "", "إيجابي"), ("لن أعود", "", "سلبي")),
    *(("المكان عادي.", "", "محايد"), ("السعر مناسب جدا", "", "إيجابي")),
]
MANDARIN = [
    *(("油价连续三周下跌", "", "财经"), ("主队加时绝杀，晋级四强", "", "体育")),
    *(("新款芯片发布", "", "科技"), ("房租还会涨吗？", "", "财经")),
    *(("女排3:0获胜", "", "体育"), ("卫星顺利入轨", "", "科技")),
]
POLITE = [
    *(("Come stai?", "", "Come sta?"), ("Siediti pure.", "", "Si sieda pure.")),
    *(("Scusa, hai l'ora?", "", "Scusi, ha l'ora?"), ("Dimmi tutto!", "", "Mi dica tutto!")),
    *(("Ti chiamo domani.", "", "La chiamo domani."), ("Vuoi un tè?", "", "Vuole un tè?")),
]
KOREAN = [
    *(("물 좀 주세요.", "", "Water, please."), ("얼마예요?", "", "How much is it?")),
    *(("길을 잃었어요.", "", "I'm lost."), ("잘 자요!", "", "Sleep well!")),
    *(("네, 맞아요.", "", "Yes, that's right."), ("비가 와요", "", "It is raining.")),
]
TURKISH = [
    *(("sıcak", "", "soğuk"), ("uzun", "", "kısa"), ("erken", "", "geç")),
    *(("açık", "", "kapalı"), ("ağır", "", "hafif"), ("dolu", "", "boş")),
]
FLAGGED = [(x, z, "Y" if y == "bug report" or "log in" in x else "N") for x, z, y in SENTENCES]
SHORT = [TRIVIA, MISTAKES, GERMAN, REVIEWS, INTENTS]
CHAT = [*SHORT, WORKED, CODE, TALKS, ORDERS, RECEIPTS]
BARE = ["", "", "", "<s>", "<bos>", "<|begin_of_text|>"]


def style(example, pools, *above, between="\n\n", before_query=""):
    """In an example, $x and $z are inputs, $a to $d options, $y the label and $n the number."""
    return example, between, pools, list(above or BARE), before_query


def _lines(example, pools, *above):
    """A style with no blank line between its examples."""
    return style(example, pools, *above, between="\n")


STYLES = {
    # Evaluation harnesses and papers.
    "gpqa": style(
        "Solve this item: $x\nChoices:\n(A) $a\n(B) $b\n(C) $c\n(D) $d\nThe right choice is ($y)",
        [CHOICES],
    ),
    "piqa": style("Goal: $x\nSolution 1: $a\nSolution 2: $b\nBetter solution: $y", [GAPS]),
    "qqp": style("Question 1: $x\nQuestion 2: $z\nDuplicate or different?\n$y", [SEARCHES]),
    "boolq": style("$z\nquestion: $x?\nanswer: $y", [STUDIES]),
    "snli": _lines("sentence1: $x sentence2: $z entailed: $y", [PAIRS]),
    "svamp": style("Q: $x\nEquations: $a; $b\nA (digits only): $y", [SUMS]),
    "olympiad": style("Problem $n. $x\n\nSolution. $y", [WORKED], "", "Show your work.\n\n"),
    "narrativeqa": style(
        "Story: $x\n\nUsing the story above, reply briefly. $z\nReply: $y",
        [PASSAGES],
        between="\n\n* * *\n\n",
    ),
    "samsum": style("$x\n\nThe chat above, in one sentence:\n$y", [TALKS], between="\n\n\n"),
    "spider": style("/* Tables: $z */\n/* Task: $x */\n$y", [SQL], "", "/* Solved tasks */\n\n"),
    "tagged code": style("[TASK]\n$x\n[/TASK]\n[PYTHON]\n$y\n[/PYTHON]", [CODE]),
    # Prompts in applications.
    "cited source": style(
        "Source [$n]: $z\nUser question: $x\nShort answer: $y",
        [TRIVIA],
        "Rules:\n1. Rely on the source.\n2. Use five words at most.\n\n",
    ),
    "owner replies": style(
        "Guest review ($z): $x\nOwner's reply: $y",
        [SELLING],
        "You run a small hotel. Match the tone of these replies.\n\n",
        between="\n\n-----\n\n",
    ),
    "entities": style('Text $n: "$x"\nEntities found:\n$y', [TRIPLES], "", "Tag the names.\n\n"),
    "fenced booking": style(
        "Request: $x\nParsed:\n```json\n$y\n```", [ORDERS], "Output valid JSON, and no more.\n\n"
    ),
    "new ticket": style(
        "Ticket: $x\nOrigin: $z\nNeeds an engineer (Y/N): $y",
        [FLAGGED],
        "Task: triage support tickets.\n\n## Past tickets\n\n",
        before_query="## New ticket\n\n",
    ),
    "angle fences": style(
        "Document:\n<<<\n$x\n>>>\nAmount: $y", [RECEIPTS], "Find the sum of money in each.\n\n"
    ),
    # Chat templates.
    "tulu": _lines("<|user|>\n$x\n<|assistant|>\n$y<|endoftext|>", CHAT, "", "<|system|>\nHelp.\n"),
    "seed": style(
        "<seed:bos>user\n$x<seed:eos><seed:bos>assistant\n$y<seed:eos>", CHAT, "", between=""
    ),
    "apertus": style(
        "<|user_start|>$x<|user_end|><|assistant_start|>$y<|assistant_end|>",
        CHAT,
        "<s>",
        "<s><|system_start|>Follow the pattern.<|system_end|>",
        between="",
    ),
    "minimax": _lines("]~b]user\n$x[e~[\n]~b]ai\n$y[e~[", CHAT, "]~!b[]~b]system\nBe plain.[e~[\n"),
    "internlm": _lines("<|User|>:$x<eoh>\n<|Bot|>:$y<eoa>", CHAT, "", "<s>"),
    "baichuan": style("<reserved_106>$x<reserved_107>$y</s>", SHORT, "", between=""),
    "falcon": _lines("User: $x\nFalcon: $y", CHAT, "", "System: Stick to the point.\n"),
    "dolly": style("### Instruction:\nFix the English.\n$x\n\n### Fix:\n$y\n\n### End", [MISTAKES]),
    # Markup.
    "indexed cases": _lines(
        '<case index="$n">\n<text>\n$x\n</text>\n<ask>$z</ask>\n<reply>$y</reply>\n</case>',
        [PASSAGES],
        "Answer from the text alone.\n\n<cases>\n",
    ),
    "html cards": _lines(
        '<div class="faq">\n  <h3>$x</h3>\n  <p>$y</p>\n</div>', [TRIVIA], "", "<h1>Quiz</h1>\n"
    ),
    "html options": _lines('  <option label="$x" value="$y"/>', [NAMING], '<select id="page">\n'),
    "latex exam": style(
        "\\question $x\n\\begin{solution}\n$y\n\\end{solution}",
        [TRIVIA, NUMBERS],
        "\\begin{questions}\n\n",
    ),
    "readme recipes": style("#### $x\n\n```sh\n$y\n```", [COMMANDS], "", "# Handy commands\n\n"),
    "org mode": _lines("* Item $n\n** Prompt\n$x\n** Response\n$y", SHORT, "", "#+TITLE: Drill\n"),
    "markdown news": _lines(
        "| $n | **$x** | $z | `$y` |",
        [NEWS],
        "| # | Headline | Lead | Desk |\n|--:|:--|:--|:--|\n",
    ),
    "jira table": _lines("|$x|$y|", [DATES, NAMING], "||Raw value||Cleaned value||\n"),
    # Code.
    "xunit": _lines('    [InlineData("$x", "$y")]', [NAMING, DATES], "    [Theory]\n"),
    "php array": _lines("    '$x' => '$y',", [PLURALS, CAPITALS], "<?php\n\nreturn [\n"),
    "r console": _lines('> slugify("$x")\n[1] "$y"', [NAMING], "", '> source("slug.R")\n'),
    "haskell clauses": _lines('plural "$x" = "$y"', [PLURALS], "plural :: String -> String\n"),
    "js objects": _lines(
        "  { text: '$x', intent: '$y' },", [INTENTS], "export const samples = [\n", "[\n"
    ),
    "code upgrade": style("# --- Python 2 ---\n$x\n# --- Python 3 ---\n$y", [PORTS]),
    "lisp": _lines('(check-equal? (iso-date "$x") "$y")', [DATES], "", "(require rackunit)\n\n"),
    # Configuration and data.
    "yaml tests": _lines(
        '  - vars:\n      query: "$x"\n    expected: "$y"', [INTENTS, GERMAN], "tests:\n"
    ),
    "properties": style("msg.$n.en=$x\nmsg.$n.fr=$y", [FRENCH], "", "# Interface strings\n"),
    "hcl": style('redirect {\n  title = "$x"\n  slug  = "$y"\n}', [NAMING], ""),
    "nested jsonl": _lines('{"translation": {"en": "$x", "de": "$y"}}', [GERMAN], ""),
    "compact jsonl": _lines('{"idx":$n,"premise":"$x","claim":"$z","gold":"$y"}', [PAIRS], ""),
    "log lines": _lines('INFO req=$n text="$x" route=$y', [INTENTS], "", "Predict the route.\n"),
    # Other languages and scripts.
    "russian quiz": style("Вопрос №$n. $x\nОтвет: $y", [RUSSIAN], "", "Отвечай кратко.\n\n"),
    "arabic reviews": _lines("$n- النص: $x\nالتصنيف: $y", [ARABIC], "", "صنف آراء الزبائن:\n"),
    "chinese headlines": _lines("标题“$x”属于哪一类？答：$y", [MANDARIN], "", "给新闻分类。\n"),
    "italian": style("Con il tu: $x\nCon il Lei: $y", [POLITE], "", "Riscrivi le frasi.\n\n"),
    "korean phrases": style("[예시 $n]\n한국어: $x\n영어: $y", [KOREAN], "", "번역하세요.\n\n"),
    "turkish opposites": _lines('"$x" sözcüğünün zıttı: $y', [TURKISH]),
    "dutch": style("Voorbeeld $n\nInvoer: $x\nUitvoer: $y", [DATES], "Zet de datums om.\n\n"),
    # Prose, and typed by hand.
    "paragraph": style("The capital city of $x is $y.", [CAPITALS], between=" "),
    "critic": style('A viewer left the remark "$x" We filed it under $y.', [REVIEWS]),
    "tutor": _lines(
        "Pupil: How do I put “$x” in German?\nTutor: $y", [GERMAN], "", "A lesson, written down.\n"
    ),
    "one and many": _lines("one $x, two $y", [PLURALS], "", "finish the last line\n\n"),
    "sums by hand": _lines("#$n  $x  (tip: $z)  ans: $y", [NUMBERS], "my homework so far:\n"),
    "old and new": style(
        "OLD: $x\nNEW: $y",
        [MISTAKES, DATES],
        "Hi! I'm tidying a list.\n\nHere is what I have done:\n\n",
        before_query="Could you do the same for this?\n\n",
    ),
    "commands wanted": _lines("* need: $x\n  -> $y", [COMMANDS], "", "Terminal notes\n\n"),
}


def drawn(seed):
    return drawn_from(STYLES, seed, unspaced=0.7)
