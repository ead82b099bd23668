"""Prompts for a model to answer, so that a head can learn its ways.

The lists and the templates are model-written. tools/bench/draft_heads.py has other subjects.
"""

import random
from collections.abc import Sequence

TOPICS = """photosynthesis, gravity, inflation, democracy, the water cycle, machine learning, black
holes, evolution, the immune system, climate change, the French Revolution, the Roman Empire,
electricity, DNA, the internet, supply and demand, meditation, recycling, solar power, the brain,
World War II, the Renaissance, probability, calculus, jazz, chess, a balanced diet, sleep, exercise,
time management, public speaking, budgeting, the stock market, encryption, cloud computing, coffee,
databases, operating systems, neural networks, earthquakes, the Moon, the solar system, rainforests,
coral reefs, antibiotics, diabetes, the heart, stress, friendship, leadership, teamwork, marketing,
remote work, social media, online privacy, electric cars, wind turbines, nuclear energy, poetry,
Shakespeare, ancient Egypt, the Industrial Revolution, the printing press, globalization, taxes,
human rights, philosophy, ethics, psychology, memory, learning a language, photography, painting,
gardening, baking bread, running, yoga, football, travel in Japan, Paris, New York City, deserts,
the ocean, whales, dogs, cats, birds, dinosaurs, bacteria, atoms, chemical reactions, magnetism,
light, sound waves, quantum computing, relativity, prime numbers, geometry, statistics, algebra,
version control, unit testing, recursion, object-oriented programming, web development, robots,
video games, cinema, classical music, architecture, agriculture, pollution, biodiversity, insurance,
credit cards, starting a business, job interviews, studying for exams, parenting, volunteering,
journalism, the United Nations, elections, the Cold War, Albert Einstein, Marie Curie, Isaac Newton,
airplanes, trains, batteries, smartphones, search engines, data science, project management,
customer service, first aid, nutrition, mental health, creativity, reading, libraries, museums,
mountains, rivers, hurricanes, the seasons, camping, cooking pasta, tea, chocolate, fashion"""
ABOUT_A_TOPIC = """What is {}?|Explain {} in simple terms.|Tell me about {}.|Why does {} matter?
|Give me five facts about {}.|Write a short paragraph about {}.|How would you teach {} to a child?
|What are the pros and cons of {}?|Give me some tips on {}.|What should a beginner know about {}?
|Describe the history of {}.|What are common mistakes about {}?|How does {} affect daily life? |Can
you give an overview of {}?|List the main ideas of {}.|How do I learn more about {}? |Write an
introduction to an essay on {}.|How does {} work?|What is the future of {}?"""
ABOUT_WORDS = """How are {} and {} related?|What causes {}?|Write a story about {} and {}.|Write an
advertisement for {}.|Write a speech about {}.|Write an email to a colleague about {}.|Write a news
report about {} and {}.|What are the advantages of {}?|Write a Python class for {}, with methods for
{}.|Write a Python function about {} and {}.|Give step-by-step instructions for {}."""
TASKS = """reverses a string, checks if a number is prime, computes a factorial, sorts a list,
returns the nth Fibonacci number, finds the largest number in a list, sums a list of numbers, checks
if a word is a palindrome, counts the words in a sentence, removes duplicates from a list, does a
binary search, merges two sorted lists, flattens a nested list, reads a file line by line, writes a
dictionary to a JSON file, parses a CSV file, finds the greatest common divisor, computes the
average of a list, finds the median of a list, transposes a matrix, rotates a list, multiplies two
matrices, checks if two words are anagrams, capitalizes each word, implements a stack, implements a
queue, reverses a linked list, finds the depth of a binary tree, does a bubble sort, does a
breadth-first search, validates an email address, generates a random password, prints a table,
counts each character in a string, finds the common items of two lists, keeps the even numbers,
squares each number in a list, converts a number to binary, checks for a leap year, swaps two
values, computes the area of a circle, finds the longest word in a text, inverts a dictionary,
retries a call, groups words by their first letter, sums the digits of a number, checks for balanced
brackets, finds two numbers that add up to a target, lists the files in a folder, downloads a web
page, formats a date, computes compound interest, splits a list into chunks, finds the missing
number, computes the distance between two points, replaces spaces with dashes, sorts a dictionary by
value, finds the most common element, lists all permutations, computes a power, simulates rolling
dice, models a bank account, keeps a list of students and grades, plays a guessing game, caches
results, removes punctuation from a text, finds the smallest number in a list, counts the lines of a
file"""
ABOUT_A_TASK = """Write a Python function that {}.|Write a Python program that {}. |How do I write
code that {}?|Show me Python code that {}, and explain it. |Write a JavaScript function that
{}.|Create a function in Python that {}, with a docstring. |Implement a function that {}, and give
an example of its use.|I need a Python script that {}."""
PEOPLE = """my manager, a colleague, a customer, my teacher, a friend, my team, a supplier, a
student, a new employee, my neighbor, a recruiter, my sister, the city council, a client, my
doctor"""
PURPOSES = """ask for a day off, say thank you for their help, apologize for a delay, plan a
meeting, invite them to a party, ask for feedback, apply for a job, follow up on an order, announce
a project, congratulate them, ask for advice, report a problem, cancel an appointment, introduce
myself"""
CHARACTERS = """a robot, a young girl, an old sailor, a dragon, a detective, a lost dog, a
scientist, a farmer, an astronaut, a wizard, a brave mouse, a teacher, a king, two friends, a
painter"""
PLOTS = """finds a secret door, learns to be kind, goes on a journey, makes a mistake, saves a
village, gets lost in a forest, discovers a map, meets a stranger, builds a machine, faces a
storm"""
SUMS = """{name} has {a} {things} and buys {b} more. How many {things} does {name} have now? |{name}
had {a} {things} and gave away {c}. How many are left? Explain your steps. |There are {c} boxes with
{b} {things} in each. How many {things} are there in all? |{name} shares {a} {things} equally among
{c} friends. How many does each get? |Solve for x: {c}x + {b} = {a}.|What is {b} percent of {a}?
Show your work. |A rectangle is {a} cm long and {b} cm wide. Find its area and its perimeter. |A car
goes {a} miles in {c} hours. What is its average speed? |{name} pays ${c} for each of {b} {things}.
What is the total cost? |Find the average of {a}, {b} and {c}, step by step."""
NAMES, THINGS = "Tom, Sara, John, Mia, Alex, Emma", "apples, books, pens, cookies, coins, tickets"
ABOUT_A_TEXT = """Summarize this text:|Rewrite this more formally:|Fix any mistakes in this text:
|Make this more concise:|Rewrite this in a friendly tone:|List the key points of this passage:
|Rephrase the following:|What is the main idea of this text?"""


def some_prompts(
    rng: random.Random, count: int, answers: Sequence[str], words: Sequence[str]
) -> list[str]:
    """`count` distinct prompts of all kinds. Some are about the start of an earlier answer, and
    many about random `words`, without which a head would know only the listed subjects.
    """

    def one_of(listed: str, separator: str = ",") -> str:
        return " ".join(rng.choice(listed.split(separator)).split())

    def explanation() -> str:
        return one_of(ABOUT_A_TOPIC, "|").format(one_of(TOPICS))

    def anything() -> str:
        return one_of(f"{ABOUT_A_TOPIC}|{ABOUT_WORDS}", "|").format(*rng.sample(words, 2))

    def code() -> str:
        return one_of(ABOUT_A_TASK, "|").format(one_of(TASKS))

    def letter() -> str:
        form = one_of("an email, a short email, a letter, a polite message")
        return f"Write {form} to {one_of(PEOPLE)} to {one_of(PURPOSES)}."

    def story() -> str:
        return f"Write a short story about {one_of(CHARACTERS)} who {one_of(PLOTS)}."

    def arithmetic() -> str:
        numbers = {"a": rng.randint(20, 200), "b": rng.randint(5, 40), "c": rng.randint(2, 9)}
        return one_of(SUMS, "|").format(name=one_of(NAMES), things=one_of(THINGS), **numbers)

    def editing() -> str:
        if not passages:
            return explanation()
        return f"{one_of(ABOUT_A_TEXT, '|')}\n\n{rng.choice(passages)}"

    starts = (answer[:300].rpartition(". ")[0] + "." for answer in answers)
    passages = [start for start in starts if len(start) > 120 and "`" not in start]
    weights = {anything: 30, explanation: 2, code: 3, letter: 1, story: 1, arithmetic: 2}
    weights[editing] = 6
    prompts: dict[str, None] = {}
    while len(prompts) < count:
        (kind,) = rng.choices(list(weights), list(weights.values()))
        prompts[kind()] = None
    return list(prompts)
