"""No change deletes a topic, a backlog, dead letters or the quarantine unless an input allows it.

A first apply takes many seconds, so each test is a sequence of changes to one deployment.
"""

import unittest

from deployment import PROJECT_ID, Deployment

TOPIC = f"projects/{PROJECT_ID}/topics/orders"
SUBSCRIPTION = f"projects/{PROJECT_ID}/subscriptions/pushweir-orders"
DEAD_LETTER_SUBSCRIPTION = f"{SUBSCRIPTION}.dead-letter"
DEAD_LETTER_TOPIC = f"projects/{PROJECT_ID}/topics/pushweir-orders.dead-letter"
BUCKET = f"b/{PROJECT_ID}-pushweir-quarantine"
QUARANTINED_OBJECT = f"{BUCKET}/o/message"
RUNTIME_MEMBER = f"serviceAccount:pushweir-runtime@{PROJECT_ID}.iam.gserviceaccount.com"
SUBSCRIPTION_REFUSAL = "Refusing to delete the backlog or dead letters of topics.orders"
SERVICE_REFUSAL = "Refusing to delete the service"
INPUTS = {
    "project_id": PROJECT_ID,
    "region": "europe-west1",
    "image": "pushweir",
    "topics": {"orders": {"create_topic": True, "sinks": ["out"]}},
    "sinks": {"out": {"type": "stdout"}},
}


class ModuleTest(unittest.TestCase):
    def deploy(self, is_released=False, **inputs):
        self.deployment = Deployment({**INPUTS, **inputs})
        self.addCleanup(self.deployment.close)
        self.inputs = self.deployment.inputs
        self.mock = self.deployment.mock
        self.deployment.install_module(is_released)
        self.deployment.apply()
        self.mock.resources[QUARANTINED_OBJECT] = {"name": "message", "generation": "1"}

    def assert_fails(self, command, expected_error):
        result = self.deployment.run_tofu(command, "-auto-approve")
        self.assertNotEqual(result.returncode, 0, result.stdout)
        self.assertIn(expected_error, " ".join(result.stdout.split()))

    def assert_refused_with_no_change(self, command, expected_error):
        self.assert_fails(command, expected_error)
        self.assertEqual(self.mock.mutations, [])

    def assert_plan_is_empty(self):
        self.deployment.run_successfully("plan", "-detailed-exitcode")

    def list_schema_projects(self):
        grant = {"role": "roles/pubsub.viewer", "members": [RUNTIME_MEMBER]}
        return sorted(name for name, policy in self.mock.policies.items() if grant in policy.get("bindings", []))

    def test_an_upgrade_replaces_nothing_and_a_filter_change_keeps_the_topic(self):
        self.deploy(is_released=True, deletion_protection=True)
        self.deployment.install_module()
        self.deployment.apply()
        self.assertEqual([entry for entry in self.mock.mutations if entry.startswith(("CREATE", "DELETE"))], [])
        self.assert_refused_with_no_change("destroy", SERVICE_REFUSAL)

        # The guide's steps, with a new entry that lacks create_topic.
        topics = self.inputs["topics"]
        topics["orders-prod"] = {"topic": "orders", "filter": 'attributes.env = "prod"', "sinks": ["out"]}
        topics["orders"]["allow_deletion"] = True
        self.deployment.apply()
        self.assertEqual(self.deployment.list_deleted_names(), [])
        del topics["orders"]
        self.deployment.apply()
        self.assertEqual(
            self.deployment.list_deleted_names(), [SUBSCRIPTION, DEAD_LETTER_SUBSCRIPTION, DEAD_LETTER_TOPIC]
        )
        self.assertIn(TOPIC, self.mock.resources)
        self.assert_plan_is_empty()

    def test_by_default_a_change_that_would_delete_messages_changes_nothing(self):
        orders = INPUTS["topics"]["orders"]
        clicks = {"create_topic": True, "allow_deletion": True, "sinks": ["out"]}
        topics = {"orders": orders, "clicks": clicks}
        self.deploy(topics=topics)
        for change in (
            {"topics": {"clicks": clicks}},
            {"topics": {**topics, "orders": {**orders, "filter": "attributes:env"}}},
            {"topics": {**topics, "orders": {**orders, "ordered": True}}},
            {"topics": {**topics, "orders": {**orders, "topic": "clicks"}}},
        ):
            with self.subTest(change):
                self.deployment.inputs = {**self.inputs, **change}
                self.assert_refused_with_no_change("apply", SUBSCRIPTION_REFUSAL)
        self.deployment.inputs = self.inputs
        self.assert_refused_with_no_change("destroy", SUBSCRIPTION_REFUSAL)

        # The guards are part of the module call, so without it only the provider's deletion_policy refuses.
        self.deployment.inputs = None
        self.assert_fails("apply", "deletion_policy")
        for name in (TOPIC, SUBSCRIPTION, DEAD_LETTER_TOPIC, DEAD_LETTER_SUBSCRIPTION, QUARANTINED_OBJECT):
            self.assertIn(name, self.mock.resources)

    def test_destroy_deletes_the_topic_and_the_quarantine_only_with_force_destroy(self):
        self.deploy(topics={"orders": {**INPUTS["topics"]["orders"], "allow_deletion": True}})
        self.assert_fails("destroy", "force_destroy")
        self.assertNotIn(SUBSCRIPTION, self.mock.resources)
        self.assertIn(TOPIC, self.mock.resources)
        self.assertIn(QUARANTINED_OBJECT, self.mock.resources)

    def test_pausing_and_schema_grants_delete_nothing_and_force_destroy_deletes_all(self):
        self.deploy()
        self.assertEqual(self.list_schema_projects(), [])
        invoices_topic = "projects/other-project/topics/invoices"
        self.mock.resources[invoices_topic] = {}
        self.inputs["topics"]["orders"]["paused"] = True
        self.inputs["topics"]["invoices"] = {"topic": invoices_topic, "sinks": ["out"]}
        self.inputs["settings"] = {"route_defaults": {"codec": "avro"}}
        self.inputs["route_settings"] = {"orders": {"codec": "json"}}
        self.deployment.apply()
        self.assertEqual(self.deployment.list_deleted_names(), [])
        self.assertFalse(self.mock.resources[SUBSCRIPTION].get("pushConfig"))
        self.assertEqual(self.list_schema_projects(), [f"projects/{PROJECT_ID}", "projects/other-project"])

        self.inputs["route_settings"] = {"orders": {"codec": "protobuf"}, "invoices": {"codec": "json"}}
        self.inputs["force_destroy"] = True
        self.deployment.apply()
        self.assertEqual(self.list_schema_projects(), [f"projects/{PROJECT_ID}"])
        self.deployment.run_successfully("destroy", "-auto-approve")
        self.assertEqual([name for name in self.mock.resources if "/versions/" not in name], [invoices_topic])
